package store

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/warmpool/warmpool/lease/api"
)

var memberScript, fenceScript = script("member"), script("fence")

var (
	// ErrLost is returned by Beat when the pool gave this node up, or has forgotten it. It must Join again.
	ErrLost = errors.New("the pool gave this node up for lost")
	// ErrReplaced is returned by Beat when a later process has joined as this node.
	ErrReplaced = errors.New("another process has joined with this node's ID, as happens when a state folder is copied")
)

// Member is a node as the pool last heard of it.
type Member struct {
	ID string `json:"-"`
	// Epoch rises each time that it joins.
	Epoch int64 `json:"epoch,string"`
	// News is what it said last, Beat when, and Silent how long ago, both by Redis's clock.
	News   string        `json:"news"`
	Beat   int64         `json:"seen,string"`
	Silent time.Duration `json:"-"`
	// Lost is set by Condemn, and Settled by Settle.
	Lost    bool `json:"lost"`
	Settled bool `json:"settled"`
}

// Roll is the answer to a heartbeat.
type Roll struct {
	Members []Member
	// Revision changes whenever a tenant does.
	Revision string
	// Gap is the time since this node's heartbeat before.
	Gap time.Duration
}

func (r *Redis) member(ctx context.Context, op, id string, epoch int64, argument any) ([]string, error) {
	answer, err := memberScript.Run(ctx, r.client, []string{poolKey + "nodes", poolKey + "meta", poolKey + "nothing"}, op, id, epoch, argument).StringSlice()
	return answer, unreachable(err)
}

// Join begins a new epoch. Once it returns, no write of an earlier one can begin or prolong a lease.
func (r *Redis) Join(ctx context.Context, news string) (Roll, error) {
	roll, err := r.report(ctx, "join", news)
	if err == nil {
		err = r.fence(ctx, r.node, r.epoch.Load()-1)
	}
	return roll, err
}

// Beat tells the pool that this node lives. After an error, and until one succeeds, the node is cut off.
func (r *Redis) Beat(ctx context.Context, news string) (Roll, error) {
	return r.report(ctx, "beat", news)
}

func (r *Redis) report(ctx context.Context, op, news string) (roll Roll, err error) {
	defer func() {
		r.inContact.Store(err == nil)
		r.journal.beat(err == nil)
	}()
	answer, err := r.member(ctx, op, r.node, r.epoch.Load(), news)
	switch {
	case err != nil:
		return roll, err
	case answer[0] == "lost":
		return roll, ErrLost
	case answer[0] == "replaced":
		return roll, ErrReplaced
	}
	epoch, _ := strconv.ParseInt(answer[1], 10, 64)
	now, _ := strconv.ParseInt(answer[2], 10, 64)
	r.epoch.Store(epoch)
	gap, _ := strconv.ParseInt(answer[3], 10, 64)
	roll.Gap, roll.Revision = time.Duration(gap)*time.Millisecond, answer[4]
	r.full.Store(answer[5] == "full")
	for pairs := answer[6:]; len(pairs) > 0; pairs = pairs[2:] {
		var stored Member
		if err := json.Unmarshal([]byte(pairs[1]), &stored); err != nil {
			return roll, err
		}
		stored.ID, stored.Silent = pairs[0], time.Duration(now-stored.Beat)*time.Millisecond
		roll.Members = append(roll.Members, stored)
	}
	return roll, nil
}

// InContact reports whether the last heartbeat succeeded.
func (r *Redis) InContact() bool { return r.inContact.Load() }

// Condemn gives a member up and fences its epoch, if it is still silent, and reports whether it did. It may be repeated.
func (r *Redis) Condemn(ctx context.Context, m Member, silence time.Duration) (bool, error) {
	answer, err := r.member(ctx, "condemn", m.ID, m.Epoch, silence.Milliseconds())
	if err != nil || answer[0] != "ok" {
		return false, err
	}
	return true, r.fence(ctx, m.ID, m.Epoch)
}

// Settle records that every lease of a condemned member has its receipt.
func (r *Redis) Settle(ctx context.Context, m Member) error {
	_, err := r.member(ctx, "settle", m.ID, m.Epoch, "")
	return err
}

// Forget takes a member off the roll, unless it has joined again.
func (r *Redis) Forget(ctx context.Context, m Member) error {
	_, err := r.member(ctx, "forget", m.ID, m.Epoch, "")
	return err
}

// Leave takes this node off the roll, unless it has leases that others must end if it does not come back.
func (r *Redis) Leave(ctx context.Context) error {
	for _, state := range []string{api.StateActive, api.StateEnding} {
		if left, err := r.List(ctx, Filter{Node: r.node, State: state, Limit: 1}); err != nil || len(left) > 0 {
			return err
		}
	}
	return r.Forget(ctx, Member{ID: r.node, Epoch: r.epoch.Load()})
}

func (r *Redis) fence(ctx context.Context, node string, epoch int64) error {
	tenants, err := r.names(ctx, "")
	if err == nil {
		_, err = gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.Cmd {
			return fenceScript.Eval(ctx, p, []string{tenantKey(tenant) + "meta"}, node, epoch)
		})
	}
	return err
}
