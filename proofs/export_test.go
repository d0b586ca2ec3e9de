package proofs

import "time"

func (p *Prover) SetClockTolerance(d time.Duration) { p.clockTolerance = d }
func (p *Prover) SetScanAllowance(bytes int64)      { p.scanAllowance = bytes }
func (p *Prover) SentinelPort() uint16              { return p.sentinel.addr.Port() }
