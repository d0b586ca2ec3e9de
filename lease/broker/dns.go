package broker

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/miekg/dns"

	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	maxQuery = 1232
	dnsTTL   = 60
	// queryTimeout covers the query's arrival, the agent's listening, and the answer.
	queryTimeout = 30 * time.Second
)

// answerQuery answers from the policy alone. No query is ever sent on, so a
// name cannot carry data out by being looked up.
func (g *Grant) answerQuery(ctx context.Context, stream *wire.Stream) {
	memory := hold{of: &g.memory}
	defer memory.end()
	if !memory.take(queryCost) {
		g.deny("a DNS query", errMemory)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	frame, err := stream.Recv()
	var query dns.Msg
	if err != nil || len(frame.Payload) > maxQuery || query.Unpack(frame.Payload) != nil || query.Response {
		return
	}
	if packed, err := g.reply(ctx, &query).Pack(); err == nil {
		_ = stream.SendBytes(wire.TagData, packed)
	}
}

func (g *Grant) reply(ctx context.Context, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable, reply.Compress = true, true, true
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 {
		reply.Rcode = dns.RcodeFormatError
		return reply
	}
	question := query.Question[0]
	addr, err := g.lookUp(ctx, question.Name)
	if err != nil {
		reply.Rcode = dns.RcodeNameError
		g.deny(strings.ToLower(strings.TrimSuffix(question.Name, ".")), err)
	} else if question.Qtype == dns.TypeA {
		reply.Answer = []dns.RR{&dns.A{
			Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: dnsTTL}, A: addr.AsSlice(),
		}}
	}
	return reply
}

// lookUp returns the address in the cell at which the agent now relays an allowed name.
func (g *Grant) lookUp(ctx context.Context, typed string) (netip.Addr, error) {
	host, _ := policy.CanonicalName(typed) // No rule matches the empty name.
	g.mu.Lock()
	var n *name
	rules, err := g.rulesLocked(host)
	if err == nil {
		n, err = g.nameLocked(host)
	}
	g.mu.Unlock()
	if err != nil {
		return netip.Addr{}, err
	}
	n.announced.Do(g.changedByGuest)
	if n.listening.Load() {
		return n.addr, nil
	}
	var taken []uint16
	ports := rules.Ports()
	for _, port := range ports {
		if err := g.conn.Listen(ctx, netip.AddrPortFrom(n.addr, port)); errors.Is(err, syscall.EADDRINUSE) {
			taken = append(taken, port)
		} else if err != nil {
			return netip.Addr{}, err
		}
	}
	if taken == nil {
		n.listening.Store(true)
		return n.addr, nil
	}
	err = refuse(ReasonPort, "a server in the lease holds ports %v on all addresses; bind it to 127.0.0.1, or use the proxy at %s",
		taken, wire.GatewayAddr)
	if len(taken) == len(ports) {
		return netip.Addr{}, err
	}
	g.deny(host, err)
	return n.addr, nil
}
