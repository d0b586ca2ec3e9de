package node

import (
	"context"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/identity"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/tenant"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// openStore comes before the keys are read, since joining a pool makes them the pool's.
func (n *Node) openStore(ctx context.Context, parts *service.Config) (_ tenant.Peers, err error) {
	if n.config.Cluster.Store == "" {
		records, err := openRecordsFile(ctx, n.config.StateDir)
		if err == nil {
			n.undo, parts.Store = append(n.undo, records.Close), records
		}
		return nil, err
	}
	n.cluster, err = cluster.Join(ctx, n.config.Cluster, cluster.Host{
		StateDir: n.config.StateDir, Logger: n.config.Logger, Registerer: n.config.Registerer,
		Used: exists(n.path(InstancesDir)), MaxRecordBytes: parts.MaxRecordBytes,
		Keys: map[string]func(string) error{
			n.path(SigningKeyFile):       func(path string) error { _, err := receipt.LoadKey(path); return err },
			n.path(broker.IssuerKeyFile): func(path string) error { _, err := identity.LoadKey(path); return err },
		},
	})
	if err != nil {
		return nil, err
	}
	n.undo, parts.Store, parts.Cluster = append(n.undo, n.cluster.Close), n.cluster.Records(), n.cluster
	return n.cluster, nil
}

// CutOff reports whether the node is in a cluster whose store it cannot reach.
func (n *Node) CutOff() bool { return n.cluster != nil && !n.cluster.Records().InContact() }
