package qemu

import (
	"context"
	"errors"
)

// LostWrites reads counters that QEMU keeps for as long as it runs. It counts
// a failure only if it reports it to the guest, which werror=report ensures.
func (m *machine) LostWrites(ctx context.Context) (bool, error) {
	var drives []struct {
		Device string `json:"device"`
		Stats  struct {
			Reads   int64 `json:"failed_rd_operations"`
			Writes  int64 `json:"failed_wr_operations"`
			Flushes int64 `json:"failed_flush_operations"`
		} `json:"stats"`
	}
	if err := m.monitor.run(ctx, command{Execute: "query-blockstats", result: &drives}); err != nil {
		return false, err
	}
	for _, drive := range drives {
		if drive.Device == "scratch" {
			return drive.Stats.Reads+drive.Stats.Writes+drive.Stats.Flushes > 0, nil
		}
	}
	return false, errors.New("QEMU has no scratch disk")
}
