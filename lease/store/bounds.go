package store

import "github.com/warmpool/warmpool/lease/account"

// historyBounds are those of package account, except in tests.
type historyBounds struct{ leaseEvents, tenantEvents, usageRows int64 }

var defaultBounds = historyBounds{account.LeaseEvents, account.TenantEvents, account.UsageRows}
