package broker

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

const (
	recordHeader     = 5
	recordAlert      = 21
	recordHandshake  = 22
	handshakeHeader  = 4
	alertDenied      = 49
	alertInternal    = 80
	extensionECH     = 0xfe0d
	extensionESNI    = 0xffce
	maxRecord        = 1<<14 + 2048
	maxHello         = 64 << 10
	serverRandomFrom = recordHeader + handshakeHeader + 2
)

// retryRandom marks a ServerHello that asks for a second ClientHello.
var retryRandom = sha256.Sum256([]byte("HelloRetryRequest"))

// serveTLS checks the name in the ClientHello before anything is dialled, then opens the session or passes it through.
func (f *flow) serveTLS(ctx context.Context, r route) {
	hello, err := f.readHello(r)
	if err == nil && r.opened() {
		err = f.open(ctx, r, hello)
	} else if err == nil {
		f.greeted()
		err = f.pass(ctx, r, hello)
	}
	if err == nil || ctx.Err() != nil {
		return
	}
	alert := byte(alertDenied)
	if f.grant.deny(r.String(), err).Reason == ReasonUnreachable {
		alert = alertInternal
	}
	f.finish([]byte{recordAlert, 3, 3, 0, 2, 2, alert})
}

func (f *flow) open(ctx context.Context, r route, hello []byte) error {
	f.grant.mu.Lock()
	authority := f.grant.authorityLocked(r.host)
	f.grant.mu.Unlock()
	if authority == nil {
		return refuse(ReasonUnreachable, "the broker's certificate for this host is not yet in the guest")
	}
	if err := f.grant.share.handshakes.Wait(ctx); err != nil {
		return err
	}
	leaf, err := authority.Leaf(r.host)
	if err != nil {
		return err
	}
	f.serveHTTP(ctx, io.MultiReader(bytes.NewReader(hello), f.in), &r, &tls.Config{
		Certificates: []tls.Certificate{*leaf}, NextProtos: []string{"http/1.1"}, MinVersion: tls.VersionTLS12, SessionTicketsDisabled: true,
	})
	return nil
}

// pass relays a session unread. It returns an error only before the session is under way.
func (f *flow) pass(ctx context.Context, r route, hello []byte) error {
	server, err := f.dial(ctx, "https", r)
	if err != nil {
		return err
	}
	defer func() { _ = server.Close() }()
	if _, err := server.Write(hello); err != nil {
		return err
	}
	// Nothing more goes up until the server has said whether it wants a second hello, which could name another host.
	answer, err := readRecord(server, nil)
	if err != nil {
		return err
	}
	if _, err := f.Write(answer); err != nil {
		return err
	}
	if random := answer[min(serverRandomFrom, len(answer)):]; answer[0] == recordHandshake &&
		(len(random) < len(retryRandom) || bytes.HasPrefix(random, retryRandom[:])) {
		if hello, err = f.readHello(r); err != nil {
			return err
		}
		if _, err := server.Write(hello); err != nil {
			return err
		}
	}
	f.relay(server)
	return nil
}

// relay copies both ways until both have ended. Frames go up uncopied, and come down through one buffer.
func (f *flow) relay(server *upstream) {
	var up sync.WaitGroup
	up.Go(func() {
		if _, err := f.in.WriteTo(server); err == nil {
			_ = server.closeWrite()
		}
	})
	_, err := f.copy(f, server)
	if f.answered.Store(err == nil); err != nil || f.stream.CloseWrite() != nil {
		f.cut()
	}
	up.Wait()
}

// readRecord appends one TLS record to buf.
func readRecord(r io.Reader, buf []byte) ([]byte, error) {
	var header [recordHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	size := int(binary.BigEndian.Uint16(header[3:]))
	if size > maxRecord {
		return nil, errors.New("a TLS record is too long")
	}
	buf = slices.Grow(append(buf, header[:]...), size)
	_, err := io.ReadFull(r, buf[len(buf):len(buf)+size])
	return buf[:len(buf)+size], err
}

// readHello charges the flow for the hello as it arrives.
func (f *flow) readHello(r route) ([]byte, error) {
	count := &headerCount{flow: f}
	return readHello(readerFunc(func(p []byte) (int, error) { return count.read(f.in, p) }), r)
}

// readHello returns the records up to the end of a ClientHello that names r's host, and no more.
func readHello(in io.Reader, r route) (records []byte, err error) {
	var handshake, header []byte
	for missing := handshakeHeader; missing != 0; {
		start := len(records)
		if records, err = readRecord(in, records); err != nil || len(records) > maxHello {
			return nil, errProtocol
		}
		// Before a second hello may come a ChangeCipherSpec and early data.
		if records[start] != recordHandshake {
			continue
		}
		handshake = append(handshake, records[start:]...)
		body := records[start+recordHeader:]
		missing -= len(body)
		if len(header) < handshakeHeader {
			if header = append(header, body[:min(len(body), handshakeHeader-len(header))]...); len(header) == handshakeHeader {
				missing += int(binary.BigEndian.Uint32(header) & 0xffffff)
			}
		}
		if missing < 0 {
			return nil, errProtocol
		}
	}
	return records, checkHello(handshake, r)
}

var errHelloSeen = errors.New("the hello was read")

// checkHello has crypto/tls parse the hello, so that one with two names or repeated extensions is refused.
func checkHello(records []byte, r route) error {
	var hello *tls.ClientHelloInfo
	config := &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: func(seen *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = seen
		return nil, errHelloSeen
	}}
	_ = tls.Server(recording{records: bytes.NewReader(records)}, config).HandshakeContext(context.Background())
	if hello == nil {
		return errProtocol
	}
	if name, _ := policy.CanonicalName(hello.ServerName); name != r.host || !isASCII(hello.ServerName) {
		return refuse(ReasonMismatch, "the TLS server name is %q", hello.ServerName)
	}
	// Where the broker is the server, a hidden name is never read. Elsewhere it could be any host's behind that address.
	if !r.opened() && (slices.Contains(hello.Extensions, extensionECH) || slices.Contains(hello.Extensions, extensionESNI)) {
		return refuse(ReasonMismatch, "an encrypted ClientHello hides the server name; turn ECH off in the client")
	}
	return nil
}

func isASCII(s string) bool {
	return !bytes.ContainsFunc([]byte(s), func(r rune) bool { return r > '~' })
}

// recording plays records to crypto/tls, and drops its answers.
type recording struct {
	net.Conn
	records io.Reader
}

func (r recording) Read(p []byte) (int, error) { return r.records.Read(p) }
func (recording) Write(p []byte) (int, error)  { return len(p), nil }
