package service

import (
	"context"
	"math"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/account"
)

// How much memory a reply takes to build and send, for each byte of what it is made from.
const (
	messageFactor = 8
	receiptFactor = 32
)

// countedMessages tells the account when a request has been decoded, and has a large reply wait for room.
type countedMessages struct{}

func (countedMessages) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		account.Decoded(ctx)
		response, err := next(ctx, request)
		if err != nil {
			return nil, err
		}
		message, _ := response.Any().(proto.Message)
		size := proto.Size(message)
		if err := account.ReserveReply(ctx, messageFactor*size); err != nil {
			return nil, err
		}
		account.Encoding(ctx, size)
		return response, nil
	}
}

func (countedMessages) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		return next(ctx, countedStream{conn, func() { account.Decoded(ctx) }})
	}
}

func (countedMessages) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

type countedStream struct {
	connect.StreamingHandlerConn
	decoded func()
}

func (s countedStream) Receive(message any) error {
	defer s.decoded()
	return s.StreamingHandlerConn.Receive(message)
}

// reserveListing comes before the store is read, since only that tells a listing's size.
func reserveListing(ctx context.Context) error { return account.ReserveReply(ctx, math.MaxInt) }

// reserveReceipt comes before a packed receipt is opened.
func reserveReceipt(ctx context.Context, packed []byte) error {
	return account.ReserveReply(ctx, receiptFactor*unpackedSize(packed))
}
