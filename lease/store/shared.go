package store

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"time"
)

// The errors of a store that several nodes share.
var (
	// ErrUnreachable is returned when the store did not answer. A write may have taken place.
	ErrUnreachable = errors.New("the store cannot be reached")
	// ErrCutOff is returned for a call that was not tried, or that came from a node which was given up for lost.
	ErrCutOff = fmt.Errorf("%w: this node is cut off from it", ErrUnreachable)
	// ErrConflict is returned by PutTenant when the stored tenant is no older.
	ErrConflict = errors.New("another node changed the tenant meanwhile")
	// ErrFull is returned by Create while Redis is at its maxmemory. All other writes go on.
	ErrFull = errors.New("the pool's Redis is at its maxmemory, so it takes no new leases until old records are pruned or it is given more")
	// ErrQuota is returned by Create for a tenant that holds Quota.MaxLeases.
	ErrQuota = errors.New("the tenant holds all the leases that it may")
)

// RateError is returned by Create for a tenant that is above Quota.Rate.
type RateError struct{ RetryAfter time.Duration }

func (*RateError) Error() string { return "the tenant acquires faster than it may" }

// Quota is what a shared store holds a tenant to, over all nodes. Zero is no limit.
type Quota struct {
	MaxLeases uint32
	Rate      float64
}

// In a shared store a lease's ID ends in "-", its node and its tenant's shard.
// So neither its node nor its record has to be looked up.
const (
	NodeDigits  = 8
	shardDigits = 6
)

// Address is the end of the ID of each lease that a node gives a tenant.
func Address(node, tenant string) string { return "-" + node + shardOf(tenant) }

func shardOf(tenant string) string {
	sum := sha256.Sum256([]byte(tenant))
	return hex.EncodeToString(sum[:shardDigits/2])
}

// NodeOf is the node that a lease's ID names, or "".
func NodeOf(id string) string {
	node, _ := addressOf(id)
	return node
}

func addressOf(id string) (node, shard string) {
	address := id[strings.LastIndexByte(id, '-')+1:]
	if len(address) != NodeDigits+shardDigits || strings.Trim(address, "0123456789abcdef") != "" {
		return "", ""
	}
	return address[:NodeDigits], address[NodeDigits:]
}
