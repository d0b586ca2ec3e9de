package outputs

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

// hungMount takes a few bytes, each just in time, and then hangs whatever becomes of its context.
type hungMount struct {
	Store
	takes int
	freed chan struct{}
}

const slowly = Stall - time.Second

func (h hungMount) Put(_ context.Context, _ string, content io.Reader, _ int64, _ func(int64) error) error {
	for range h.takes {
		time.Sleep(slowly)
		_, _ = content.Read(make([]byte, 1))
	}
	<-h.freed
	return nil
}

func TestAStoreIsWaitedForWhileItMovesAndLeftBehindOnceItHangs(t *testing.T) {
	const size = 3
	for takes := range size + 1 {
		synctest.Test(t, func(t *testing.T) {
			store, began := hungMount{takes: takes, freed: make(chan struct{})}, time.Now()
			defer close(store.freed)
			ctx, moved, stop := untilStalled(t.Context())
			defer stop()
			err := put(ctx, store, "name", size, nil, func(w io.Writer) (err error) {
				for counted := (&limited{to: w, left: size, moved: moved}); counted.left > 0 && err == nil; {
					_, err = counted.Write([]byte{1})
				}
				return err
			})
			if took := time.Since(began); !errors.Is(err, ErrStore) || !errors.Is(err, ErrStalled) || took != time.Duration(takes)*slowly+Stall {
				t.Errorf("after %d bytes and %s: %v", takes, took, err)
			}
		})
	}
}
