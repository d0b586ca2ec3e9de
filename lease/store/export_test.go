package store

// SetBounds gives a store smaller bounds on each tenant's history.
func SetBounds(s Store, leaseEvents, tenantEvents, usageRows int64) {
	bounds := historyBounds{leaseEvents, tenantEvents, usageRows}
	switch s := s.(type) {
	case *SQLite:
		s.bounds = bounds
	case *Redis:
		s.bounds = bounds
	}
}

// BeforeSync has each wait for the disk call hook first.
func (s *SQLite) BeforeSync(hook func()) {
	s.writer.syncs.turn.Lock()
	defer s.writer.syncs.turn.Unlock()
	sync := s.writer.syncs.run
	s.writer.syncs.run = func(outcomes []*error) {
		hook()
		sync(outcomes)
	}
}
