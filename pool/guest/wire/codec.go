package wire

import (
	"encoding/binary"
	"fmt"
)

// maxList bounds a list, whose elements take more room decoded than encoded.
const maxList = 1 << 16

// codec walks a message's fields to write or to read them, so that each
// message states its layout once.
type codec struct {
	buf     []byte
	reading bool
	bad     bool
}

// Message is a typed payload.
type Message interface {
	Tag() Tag
	fields(c *codec)
}

func encode(m Message) []byte {
	c := codec{buf: make([]byte, 0, 256)}
	m.fields(&c)
	return c.buf
}

// Decode fills m from a frame, keeping no reference to it.
func Decode(f Frame, m Message) error {
	if f.Tag != m.Tag() {
		return fmt.Errorf("%w: message %d where %d belongs", ErrProtocol, f.Tag, m.Tag())
	}
	c := codec{buf: f.Payload, reading: true}
	m.fields(&c)
	if c.bad || len(c.buf) > 0 {
		return fmt.Errorf("%w: malformed message %d", ErrProtocol, f.Tag)
	}
	return nil
}

func number[T ~int | ~int64 | ~uint32 | ~uint16 | ~uint8](c *codec, v *T) {
	if !c.reading {
		c.buf = binary.AppendVarint(c.buf, int64(*v))
		return
	}
	n, size := binary.Varint(c.buf)
	if size <= 0 || int64(T(n)) != n {
		c.bad = true
		return
	}
	*v, c.buf = T(n), c.buf[size:]
}

// length moves a count of things that each take at least one byte.
func length(c *codec, n int) int {
	number(c, &n)
	if c.reading && (c.bad || n < 0 || n > len(c.buf)) {
		c.bad = true
		return 0
	}
	return n
}

func flag(c *codec, v *bool) {
	var n uint8
	if *v {
		n = 1
	}
	number(c, &n)
	if c.reading {
		*v = n != 0
	}
}

func text(c *codec, v *string) {
	n := length(c, len(*v))
	if c.reading {
		*v, c.buf = string(c.buf[:n]), c.buf[n:]
		return
	}
	c.buf = append(c.buf, *v...)
}

func blob(c *codec, v *[]byte) {
	n := length(c, len(*v))
	if c.reading {
		*v, c.buf = append([]byte(nil), c.buf[:n]...), c.buf[n:]
		return
	}
	c.buf = append(c.buf, *v...)
}

func texts(c *codec, v *[]string) {
	n := length(c, len(*v))
	if c.reading {
		if n > maxList {
			c.bad = true
			return
		}
		*v = nil
		if n > 0 {
			*v = make([]string, n)
		}
	}
	for i := range *v {
		text(c, &(*v)[i])
	}
}
