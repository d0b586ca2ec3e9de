package store

import "time"

// Bounds on what outlives a lease's record. Each tenant has all of each to itself.
const (
	// HistoryAge is how long usage and audit events are kept: a year's bills, and time to check them.
	HistoryAge = 400 * 24 * time.Hour
	// MaxLeaseEvents bounds the audit events about a tenant's leases. Its oldest go.
	MaxLeaseEvents = 1_000_000
	// MaxTenantEvents bounds those about the tenant and its keys, which the others never push out.
	MaxTenantEvents = 100_000
	// MaxUsageRows bounds a tenant's rows of usage, one for each day, subject and template. Its oldest are summed under OtherSubjects.
	MaxUsageRows = 250_000
)

// Bounds on one read.
const (
	// MaxPageBytes is the size at which no further lease is added to a page.
	MaxPageBytes = 2 << 20
	// MaxPageWork is how many bytes of records are searched for one page.
	MaxPageWork = 32 << 20
	// MaxUsageBytes is the size of a tenant's part of a report of usage, at which further subjects are summed under OtherSubjects.
	MaxUsageBytes = 8 << 20
)

// historyBounds are the constants above, except in tests.
type historyBounds struct{ leaseEvents, tenantEvents, usageRows int64 }

var defaultBounds = historyBounds{MaxLeaseEvents, MaxTenantEvents, MaxUsageRows}
