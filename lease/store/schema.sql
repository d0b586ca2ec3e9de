-- Times are Unix nanoseconds. Messages of the API are stored as protobuf.

CREATE TABLE leases (
    id              TEXT NOT NULL UNIQUE,
    tenant          TEXT NOT NULL,
    state           TEXT NOT NULL,
    template        TEXT NOT NULL,
    subject         TEXT NOT NULL,
    run_id          TEXT NOT NULL,
    labels          TEXT NOT NULL,
    has_outputs     INTEGER NOT NULL,
    idempotency_key TEXT NOT NULL,
    request_mac     BLOB,
    seen_at         INTEGER NOT NULL,
    retain_until    INTEGER NOT NULL DEFAULT 0,
    bytes           INTEGER NOT NULL DEFAULT 0,
    lease           BLOB NOT NULL,
    receipt         BLOB,
    resume          BLOB
) STRICT;
CREATE INDEX leases_by_tenant ON leases (tenant, id);
CREATE INDEX leases_unfinished ON leases (id) WHERE state != 'ended';
CREATE UNIQUE INDEX leases_by_key ON leases (tenant, idempotency_key) WHERE idempotency_key != '';
CREATE INDEX leases_to_prune ON leases (has_outputs, retain_until, bytes) WHERE state = 'ended';

CREATE TABLE tenants (
    name   TEXT PRIMARY KEY,
    tenant TEXT NOT NULL
) STRICT;

CREATE TABLE usage (
    tenant       TEXT NOT NULL,
    day          TEXT NOT NULL,
    subject      TEXT NOT NULL,
    template     TEXT NOT NULL,
    leases       INTEGER NOT NULL,
    microseconds INTEGER NOT NULL,
    PRIMARY KEY (tenant, day, subject, template)
) STRICT, WITHOUT ROWID;

CREATE TABLE audit (
    seq         INTEGER PRIMARY KEY,
    time        INTEGER NOT NULL,
    tenant      TEXT NOT NULL,
    about_lease INTEGER NOT NULL,
    event       BLOB NOT NULL
) STRICT;
