package store

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"embed"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

const (
	redisFormat = "1"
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
	// Outbox is a folder of the node's own, for records that Redis cannot take yet. Journal is another, for receipts that it may yet lose.
	Outbox, Journal string
	// MaxBytes is what Prunable will be given. Unless it is zero, Redis must have the memory for it.
	MaxBytes int64
	Logger   *slog.Logger
}

// Redis is a Store that several nodes share. All of a tenant's keys have one
// hash tag, so a write is one script, and tenants spread over a Cluster. A node
// writes only its own leases, and only once it has joined.
//
// That a lease has ended is never refused: where Redis does not answer, the
// write waits in the outbox, which outlives the process, until Flush.
type Redis struct {
	client  redis.UniversalClient
	node    string
	log     *slog.Logger
	outbox  *outbox
	journal *journal
	turns   turns
	bounds  historyBounds
	// limited is whether Redis had a maxmemory when the store was opened.
	limited  bool
	maxBytes int64
	// full is whether the last heartbeat found Redis at its maxmemory, and fullFor the last tenant that was refused for that.
	full    atomic.Bool
	fullFor atomic.Pointer[string]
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
	r := &Redis{client: client, node: config.Node, log: config.Logger, bounds: defaultBounds, maxBytes: config.MaxBytes}
	r.inContact.Store(true)
	if err = r.inspect(ctx); err == nil {
		r.outbox, err = openOutbox(config.Outbox)
	}
	if err == nil {
		r.journal, err = openJournal(config.Journal)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open the records in %s: %w", RedactURL(config.URL), err), client.Close())
	}
	return r, nil
}

// Shared returns what the pool holds under name, or ErrNotFound.
func (r *Redis) Shared(ctx context.Context, name string) ([]byte, error) {
	value, err := r.client.HGet(ctx, poolKey+"shared", name).Bytes()
	if errors.Is(err, redis.Nil) {
		return nil, ErrNotFound
	}
	return value, unreachable(err)
}

var shareScript = script("share")

// Share offers the pool a value, and returns the first that any node offered under that name.
func (r *Redis) Share(ctx context.Context, name string, value []byte) ([]byte, error) {
	first, err := shareScript.Run(ctx, r.client, []string{poolKey + "shared"}, name, value).Text()
	return []byte(first), unreachable(err)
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
