package store

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"embed"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/redis/go-redis/v9/maintnotifications"
)

const (
	redisFormat = "1"
	// redisHang bounds each of dialling, writing and reading.
	redisHang = 2 * time.Second
	// poolKey starts the keys that belong to no tenant. No call about a lease touches one.
	poolKey = "warmpool:{pool}:"
)

//go:embed redis/*.lua
var scripts embed.FS

// script is the named file, after the functions that all share.
func script(name string) *redis.Script {
	common, _ := scripts.ReadFile("redis/common.lua")
	body, err := scripts.ReadFile("redis/" + name + ".lua")
	if err != nil {
		panic(err)
	}
	return redis.NewScript(string(common) + string(body))
}

// RedisConfig says which Redis, and for which node.
type RedisConfig struct {
	// URL is go-redis's. With master_name it names Sentinels, and with cluster=true a Redis Cluster.
	URL string
	// Roots replace the system's, and Certificates are shown to a server that asks for one.
	Roots        *x509.CertPool
	Certificates []tls.Certificate
	// Node is NodeDigits hexadecimal digits.
	Node string
	// Outbox is a folder of the node's own, for records that Redis cannot take yet.
	Outbox string
	Logger *slog.Logger
}

// Redis is a Store that several nodes share. All of a tenant's keys have one
// hash tag, so a write is one script, and tenants spread over a Cluster. A node
// writes only its own leases, and only once it has joined.
//
// That a lease has ended is never refused: where Redis does not answer, the
// write waits in the outbox, which outlives the process, until Flush.
type Redis struct {
	client redis.UniversalClient
	node   string
	outbox *outbox
	// batchers has a *batcher[*scriptCall] for each tenant, so that a shard which hangs holds up no other.
	batchers sync.Map
	// epoch names this node's stay in the pool, and writes counts what it has sent.
	epoch, writes atomic.Int64
	// inContact is whether the last Join or Beat succeeded. While not, nothing else is tried.
	inContact atomic.Bool
}

var _ Store = (*Redis)(nil)

// OpenRedis connects, and checks that the server will keep what it is given.
func OpenRedis(ctx context.Context, config RedisConfig) (*Redis, error) {
	logging.Disable() // The library would write each failed dial to stderr, past the service's log.
	client, err := newClient(config)
	if err != nil {
		return nil, err
	}
	r := &Redis{client: client, node: config.Node}
	r.inContact.Store(true)
	if err = r.inspect(ctx, config.Logger); err == nil {
		r.outbox, err = openOutbox(config.Outbox)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open the records in %s: %w", RedactURL(config.URL), err), client.Close())
	}
	return r, nil
}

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
			options.MaintNotificationsConfig = plain
			return redis.NewClusterClient(options)
		}, err
	case query.Has("master_name"):
		options, err := redis.ParseFailoverURL(parsed.String())
		return func() redis.UniversalClient {
			secure(options.TLSConfig)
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

func (r *Redis) inspect(ctx context.Context, log *slog.Logger) error {
	command := redis.NewInfoCmd(ctx, "info")
	if err := r.client.Process(ctx, command); err != nil {
		return err
	}
	_, clustered := r.client.(*redis.ClusterClient)
	policy := command.Item("Memory", "maxmemory_policy")
	switch mode := command.Item("Server", "redis_mode"); {
	case mode == "cluster" && !clustered:
		return errors.New("it is a Redis Cluster: add ?cluster=true to the URL")
	case mode == "sentinel":
		return errors.New("it is a Sentinel: add ?master_name=NAME to the URL")
	case command.Item("Memory", "maxmemory") != "0" && (policy == "allkeys-lru" || policy == "allkeys-lfu" || policy == "allkeys-random"):
		return fmt.Errorf("its maxmemory-policy is %s, which would drop live leases: set noeviction", policy)
	case command.Item("Persistence", "aof_enabled") == "0":
		log.WarnContext(ctx, "Redis has appendonly off, so its crash loses the receipts and usage written since its last snapshot")
	}
	format, err := r.Share(ctx, "format", []byte(redisFormat))
	if err == nil && string(format) != redisFormat {
		err = fmt.Errorf("they have format %.20s, and this warmpool reads up to %s: upgrade it", format, redisFormat)
	}
	return err
}

// Shared returns what the pool holds under name, or ErrNotFound.
func (r *Redis) Shared(ctx context.Context, name string) ([]byte, error) {
	value, err := r.client.HGet(ctx, poolKey+"shared", name).Bytes()
	if errors.Is(err, redis.Nil) {
		return nil, ErrNotFound
	}
	return value, unreachable(err)
}

// Share offers the pool a value, and returns the first that any node offered under that name.
func (r *Redis) Share(ctx context.Context, name string, value []byte) ([]byte, error) {
	if err := r.client.HSetNX(ctx, poolKey+"shared", name, value).Err(); err != nil {
		return nil, unreachable(err)
	}
	return r.Shared(ctx, name)
}

func unreachable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnreachable, err)
}

// run ignores cancellation, so that its caller knows whether a write took place as often as it can.
func (r *Redis) run(ctx context.Context, s *redis.Script, keys []string, args ...any) (string, error) {
	if !r.inContact.Load() {
		return "", ErrCutOff
	}
	answer, err := s.Run(context.WithoutCancel(ctx), r.client, keys, args...).Text()
	return answer, unreachable(err)
}

// gather sends one command for each item, in one round trip to each server.
func gather[Item any, Command redis.Cmder](ctx context.Context, r *Redis, items []Item, ask func(redis.Pipeliner, Item) Command) ([]Command, error) {
	if !r.inContact.Load() {
		return nil, ErrCutOff
	}
	commands, pipe := make([]Command, len(items)), r.client.Pipeline()
	for i, item := range items {
		commands[i] = ask(pipe, item)
	}
	_, _ = pipe.Exec(ctx) // Its error is the first command's, which may be only a missing key.
	for _, command := range commands {
		if err := command.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return nil, unreachable(err)
		}
	}
	return commands, nil
}

// ask is gather for one command.
func ask[Command redis.Cmder](ctx context.Context, r *Redis, one func(redis.Pipeliner) Command) (command Command, err error) {
	commands, err := gather(ctx, r, []bool{true}, func(p redis.Pipeliner, _ bool) Command { return one(p) })
	if err == nil {
		command = commands[0]
	}
	return command, err
}

// tenantKey starts the keys of one tenant.
func tenantKey(tenant string) string { return "warmpool:{" + shardOf(tenant) + "}:" + tenant + ":" }

// leaseKey lies in its tenant's slot.
func leaseKey(id string) string {
	_, shard := addressOf(id)
	return "warmpool:{" + shard + "}:/" + id
}

// Close implements Store. What is still in the outbox is sent after the next start.
func (r *Redis) Close() error { return r.client.Close() }
