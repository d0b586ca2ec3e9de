package e2b

import (
	"bufio"
	"context"
	"encoding/json"
)

const (
	// itemCost is what an item takes beside its text.
	itemCost = 96
	// writeSize is how much of an array is gathered for one write.
	writeSize = 16 << 10
)

// encode spells one item of a reply's array, and counts it against the tenant until the request ends.
func (s *sandbox) encode(ctx context.Context, item any) (json.RawMessage, error) {
	text, err := json.Marshal(item)
	if err != nil {
		return nil, err
	}
	return text, s.charge.Add(ctx, cap(text)+itemCost)
}

// sendArray answers with items, between two texts, without making a second copy of them.
func (s *sandbox) sendArray(before string, items []json.RawMessage, after string) *sent {
	s.reply.Header().Set("Content-Type", "application/json")
	w := bufio.NewWriterSize(s.reply, writeSize)
	_, _ = w.WriteString(before + "[")
	for i, item := range items {
		if i > 0 {
			_ = w.WriteByte(',')
		}
		_, _ = w.Write(item)
	}
	_, _ = w.WriteString("]" + after)
	// A write fails only when there is nobody left to tell.
	_ = w.Flush()
	return &sent{}
}
