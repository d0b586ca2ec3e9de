package config

import (
	"cmp"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/units"
)

const minLostAfter = units.Duration(time.Second)

// StoreURL names the Redis that several nodes share. Empty is SQLite, in the state folder.
type StoreURL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *StoreURL) UnmarshalText(text []byte) error {
	if *s = StoreURL(strings.TrimSpace(string(text))); *s == "" {
		return nil
	}
	return store.CheckRedisURL(string(*s))
}

// MarshalText implements encoding.TextMarshaler.
func (s StoreURL) MarshalText() ([]byte, error) { return []byte(store.RedactURL(string(s))), nil }

// Cluster is how a node takes part in the pool of its Store.
type Cluster struct {
	Name      string         `yaml:"name,omitempty"`
	KeyFile   Path           `yaml:"key_file,omitempty"`
	Listen    string         `yaml:"listen,omitempty"`
	Advertise string         `yaml:"advertise,omitempty"`
	LostAfter units.Duration `yaml:"lost_after,omitempty"`
	// RedisCA replaces the system's roots, and RedisCert and RedisKey are for a Redis that asks for a certificate.
	RedisCA   Path `yaml:"redis_ca,omitempty"`
	RedisCert Path `yaml:"redis_cert,omitempty"`
	RedisKey  Path `yaml:"redis_key,omitempty"`
}

func (c *Config) checkCluster() error {
	k := &c.Cluster
	if _, err := strconv.Atoi(k.Listen); err == nil {
		k.Listen = ":" + k.Listen
	}
	host, _, _ := net.SplitHostPort(k.Advertise)
	return cmp.Or(
		c.require(c.Store != "" || *k == Cluster{}, "cluster", "nodes meet in Redis: set store: redis://HOST:PORT"),
		c.require(isAddress(k.Listen), "cluster.listen", "write it as HOST:PORT, or a port alone"),
		c.require(isAddress(k.Advertise) && (k.Advertise == "" || host != "" && !net.ParseIP(host).IsUnspecified()), "cluster.advertise", "write the HOST:PORT at which other nodes reach this one"),
		c.require(k.Advertise == "" || k.Listen != "", "cluster.advertise", "set cluster.listen too, to the port that this leads to"),
		c.require(!c.Sets("cluster.lost_after") || k.LostAfter >= minLostAfter, "cluster.lost_after", "it must be at least %s", minLostAfter),
		c.require((k.RedisCert == "") == (k.RedisKey == ""), "cluster", "set both redis_cert and redis_key"),
		c.require(k.RedisCA+k.RedisCert == "" || strings.HasPrefix(string(c.Store), "rediss:"), "store", "certificates are set, but only rediss:// uses TLS"),
		c.checkExists("cluster.redis_ca", k.RedisCA, "name a file of PEM certificates"),
		c.checkExists("cluster.redis_cert", k.RedisCert, "name the certificate, in PEM"),
		c.checkExists("cluster.redis_key", k.RedisKey, "name the private key, in PEM"),
	)
}

func isAddress(text string) bool {
	_, port, _ := net.SplitHostPort(text)
	_, err := strconv.ParseUint(port, 10, 16)
	return text == "" || err == nil
}
