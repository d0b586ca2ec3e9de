package serve

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"os"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/lease/cluster"
)

func clusterOf(c *config.Config) (cluster.Config, error) {
	k := c.Cluster
	settings := cluster.Config{
		Store: string(c.Store), Name: k.Name, KeyFile: string(k.KeyFile), Listen: k.Listen, Advertise: k.Advertise, LostAfter: time.Duration(k.LostAfter),
	}
	if k.RedisCA != "" {
		text, err := os.ReadFile(string(k.RedisCA))
		if err != nil {
			return settings, c.Errorf("cluster.redis_ca", "%w", err)
		}
		if settings.Roots = x509.NewCertPool(); !settings.Roots.AppendCertsFromPEM(bytes.TrimPrefix(text, []byte("\ufeff"))) {
			return settings, c.Errorf("cluster.redis_ca", "%s holds no certificate in PEM", k.RedisCA)
		}
	}
	if k.RedisCert != "" {
		certificate, err := tls.LoadX509KeyPair(string(k.RedisCert), string(k.RedisKey))
		if err != nil {
			return settings, c.Errorf("cluster.redis_cert", "it and redis_key must be a pair, in PEM: %w", err)
		}
		settings.Certificates = []tls.Certificate{certificate}
	}
	return settings, nil
}
