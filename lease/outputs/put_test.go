package outputs

import (
	"context"
	"errors"
	"io"
	"testing"
)

// hungMount never returns while the test runs, whatever becomes of its context.
type hungMount struct {
	Store
	entered func()
	test    context.Context
}

func (h hungMount) Put(context.Context, string, io.Reader, int64) error {
	h.entered()
	<-h.test.Done()
	return nil
}

func TestAStoreThatIgnoresItsContextIsLeftBehind(t *testing.T) {
	for _, content := range []string{"", "more than it takes"} {
		ctx, cancel := context.WithCancelCause(t.Context())
		err := put(ctx, hungMount{entered: func() { cancel(ErrStalled) }, test: t.Context()}, "name", -1, func(w io.Writer) (err error) {
			if content != "" {
				_, err = io.WriteString(w, content)
			}
			return err
		})
		if !errors.Is(err, ErrStore) || !errors.Is(err, ErrStalled) {
			t.Errorf("with %q: %v", content, err)
		}
	}
}
