package reset

import (
	"context"
	"errors"
	"fmt"
	"testing"
)

func TestAHangKeepsWhatItsStepSaid(t *testing.T) {
	for format, want := range map[string]string{
		"%w":                             "no answer in 0s",
		"%w; it last said: Kernel panic": "no answer in 0s: no answer; it last said: Kernel panic",
	} {
		err := within(t.Context(), 0, func(ctx context.Context) error { return fmt.Errorf(format, context.Cause(ctx)) })
		if !errors.Is(err, errHung) || err.Error() != want {
			t.Errorf("got %q, want %q", err, want)
		}
	}
}
