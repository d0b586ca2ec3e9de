package store

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// redisHang bounds each of dialling, writing and reading.
const redisHang = 2 * time.Second

// CheckRedisURL says what is wrong with a URL, without repeating it.
func CheckRedisURL(text string) error {
	_, err := parseURL(text, func(*tls.Config) {})
	return err
}

// RedactURL leaves out passwords.
func RedactURL(text string) string {
	parsed, err := url.Parse(text)
	if err != nil {
		return ""
	}
	if query := parsed.Query(); query.Has("password") {
		query.Set("password", "xxxxx")
		parsed.RawQuery = query.Encode()
	}
	return parsed.Redacted()
}

func newClient(config RedisConfig) (redis.UniversalClient, error) {
	connect, err := parseURL(config.URL, func(c *tls.Config) {
		if c != nil {
			c.RootCAs, c.Certificates = config.Roots, config.Certificates
		}
	})
	if err != nil {
		return nil, err
	}
	return connect(), nil
}

func parseURL(text string, secure func(*tls.Config)) (connect func() redis.UniversalClient, err error) {
	parsed, err := url.Parse(text)
	if err != nil || parsed.Host == "" || parsed.Scheme != "redis" && parsed.Scheme != "rediss" {
		return nil, errors.New("write it as redis://HOST:PORT or rediss://USER:PASSWORD@HOST:PORT, with a password's punctuation percent-encoded")
	}
	query := parsed.Query()
	for _, name := range []string{"read_only", "replica_only", "route_by_latency", "route_randomly"} {
		if query.Has(name) {
			return nil, fmt.Errorf("remove %s: a replica's answer may be out of date", name)
		}
	}
	clustered := query.Get("cluster") == "true"
	query.Del("cluster")
	// Callers retry, and the heartbeat notices an outage. Waiting here would only hold an instance.
	defaults := url.Values{"dial_timeout": {redisHang.String()}, "read_timeout": {redisHang.String()}, "dialer_retries": {"1"}, "max_retries": {"-1"}}
	for name, value := range defaults {
		if !query.Has(name) {
			query[name] = value
		}
	}
	parsed.RawQuery = query.Encode()
	plain := &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	switch {
	case clustered:
		options, err := redis.ParseClusterURL(parsed.String())
		return func() redis.UniversalClient {
			secure(options.TLSConfig)
			options.MaintNotificationsConfig, options.Dialer = plain, dialDiscovered(options.TLSConfig, options.DialTimeout)
			return redis.NewClusterClient(options)
		}, err
	case query.Has("master_name"):
		options, err := redis.ParseFailoverURL(parsed.String())
		return func() redis.UniversalClient {
			secure(options.TLSConfig)
			options.Dialer = dialDiscovered(options.TLSConfig, options.DialTimeout)
			return redis.NewFailoverClient(options)
		}, err
	default:
		options, err := redis.ParseURL(parsed.String())
		return func() redis.UniversalClient {
			secure(options.TLSConfig)
			options.MaintNotificationsConfig = plain
			return redis.NewClient(options)
		}, err
	}
}

// dialDiscovered checks each server that a Sentinel or a Cluster names against its own name, where
// the library would ask all for the URL's. One that is named by its address may show the URL's instead.
func dialDiscovered(config *tls.Config, timeout time.Duration) func(context.Context, string, string) (net.Conn, error) {
	if config == nil {
		return nil
	}
	own := config.Clone()
	own.ServerName = ""
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := redis.NewDialer(&redis.Options{DialTimeout: timeout, TLSConfig: own})(ctx, network, address)
		wrong, misnamed := errors.AsType[x509.HostnameError](err)
		if misnamed && net.ParseIP(wrong.Host) != nil && config.ServerName != "" && wrong.Certificate.VerifyHostname(config.ServerName) == nil {
			return redis.NewDialer(&redis.Options{DialTimeout: timeout, TLSConfig: config})(ctx, network, address)
		}
		return conn, err
	}
}
