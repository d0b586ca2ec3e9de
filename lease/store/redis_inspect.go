package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"
)

// memoryPerRecordByte is the memory that Redis needs for each byte of records.max_size: for the
// records with its own overhead, and a quarter each for audit events and usage.
const memoryPerRecordByte = 2

// safePolicies evict no key that has no expiry, which every record is.
var safePolicies = []string{"noeviction", "volatile-lru", "volatile-lfu", "volatile-lrm", "volatile-random", "volatile-ttl"}

// inspect refuses a server that would lose or misread the records, or cannot hold them.
func (r *Redis) inspect(ctx context.Context) error {
	var mu sync.Mutex
	var servers []*redis.InfoCmd
	describe := func(ctx context.Context, server *redis.Client) error {
		info := server.InfoMap(ctx)
		mu.Lock()
		defer mu.Unlock()
		servers = append(servers, info)
		return info.Err()
	}
	var err error
	cluster, clustered := r.client.(*redis.ClusterClient)
	if clustered {
		err = cluster.ForEachMaster(ctx, describe)
	} else {
		err = describe(ctx, r.client.(*redis.Client))
	}
	if err != nil {
		return err
	}
	for _, info := range servers {
		if err := checkServer(ctx, info, clustered, r.log); err != nil {
			return err
		}
		if err := r.checkMemory(ctx, info); err != nil {
			return err
		}
	}
	format, err := r.Share(ctx, "format", []byte(redisFormat))
	if err == nil && string(format) != redisFormat {
		err = fmt.Errorf("they have format %.20s, and this warmpool reads up to %s: upgrade it", format, redisFormat)
	}
	return err
}

func checkServer(ctx context.Context, info *redis.InfoCmd, clustered bool, log *slog.Logger) error {
	policy := info.Item("Memory", "maxmemory_policy")
	// Valkey has its own name for the mode.
	switch mode := cmp.Or(info.Item("Server", "redis_mode"), info.Item("Server", "server_mode")); {
	case mode == "cluster" && !clustered:
		return errors.New("it is a Redis Cluster: add ?cluster=true to the URL")
	case mode == "sentinel":
		return errors.New("it is a Sentinel: add ?master_name=NAME to the URL")
	case info.Item("Memory", "maxmemory") != "0" && policy != "" && !slices.Contains(safePolicies, policy):
		return fmt.Errorf("its maxmemory-policy is %.40s, which could drop live leases: set noeviction", policy)
	case info.Item("Persistence", "aof_enabled") == "0":
		log.WarnContext(ctx, "Redis has appendonly off, so its crash loses the receipts and usage written since its last snapshot")
	}
	return nil
}

// checkMemory holds each server to the whole of records.max_size, since one tenant may have all of that.
func (r *Redis) checkMemory(ctx context.Context, info *redis.InfoCmd) error {
	limit, _ := strconv.ParseInt(info.Item("Memory", "maxmemory"), 10, 64)
	used, _ := strconv.ParseInt(info.Item("Memory", "used_memory"), 10, 64)
	if limit == 0 || r.maxBytes == 0 {
		return nil
	}
	r.limited = true
	if limit/memoryPerRecordByte >= r.maxBytes {
		return nil
	}
	const mib = 1 << 20
	tooSmall := fmt.Errorf("its maxmemory is %.1f MiB, and records.max_size of %.1f MiB needs %d times that: raise the one, or lower the other",
		float64(limit)/mib, float64(r.maxBytes)/mib, memoryPerRecordByte)
	// A node that left leases must come back for them, and a full Redis needs a node to prune it.
	listed, err := r.client.HExists(ctx, poolKey+"nodes", r.node).Result()
	if err != nil {
		return err
	}
	_, err = r.Shared(ctx, "format")
	if hasPool := !errors.Is(err, ErrNotFound); !listed && (used < limit || !hasPool) {
		return tooSmall
	}
	r.log.ErrorContext(ctx, "Redis is too small for the records, and refuses new leases whenever it is full", "error", tooSmall)
	return nil
}
