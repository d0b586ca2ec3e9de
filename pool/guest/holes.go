package guest

import (
	"context"
	"errors"
	"io"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// longestHole is the most that is gathered into one, so that an upload of nothing but zeros still notices its end.
const longestHole = 1 << 30

// ReadSparse is ReadFrom, with pages of zeros left as holes where the agent can keep them.
func (u *Upload) ReadSparse(content io.Reader) error {
	if takes, err := u.takesHoles(); err != nil {
		return err
	} else if !takes {
		_, err = u.ReadFrom(content)
		return err
	}
	var hole int64
	endHole := func() (err error) {
		if hole > 0 {
			err, hole = u.explain(u.tree.WriteHole(hole)), 0
		}
		return err
	}
	err := inChunks(content, func(data []byte) (err error) {
		for len(data) > 0 && err == nil {
			n, zero := wire.FirstRun(data)
			if zero {
				hole += int64(n)
			}
			if !zero || hole >= longestHole {
				err = endHole()
			}
			if !zero && err == nil {
				_, err = u.Write(data[:n])
			}
			data = data[n:]
		}
		return err
	})
	if err != nil {
		return err
	}
	return endHole()
}

// askForHoles reports whether the agent knows holes. One that does not would end the session at the first.
func (f Files) askForHoles(ctx context.Context) (bool, error) {
	err := f.conn.tell(ctx, &wire.FileOp{Verb: wire.TakesHoles})
	if _, refused := errors.AsType[*wire.Failure](err); refused {
		return false, nil
	}
	return err == nil, err
}
