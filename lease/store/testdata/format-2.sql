BEGIN TRANSACTION;
CREATE TABLE audit (
    seq         INTEGER PRIMARY KEY,
    time        INTEGER NOT NULL,
    tenant      TEXT NOT NULL,
    about_lease INTEGER NOT NULL,
    event       BLOB NOT NULL
) STRICT;
INSERT INTO "audit" VALUES(1,1798891200000000000,'acme',1,X'0A0608C0CDE3D906120D6C656173652E616371756972651A0461636D652A0B6C732D3030303030303031');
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
INSERT INTO "leases" VALUES('ls-00000001','acme','ended','default','alice','','null',0,'job-7',X'0102',1798891260000000000,1798894860000000000,576,X'0A0B6C732D30303030303030311205656E6465641A160A0461636D651205616C696365320764656661756C742A0608C0CDE3D9064A0872656C6561736564',X'7B7D',X'0304');
CREATE TABLE tenants (
    name   TEXT PRIMARY KEY,
    tenant TEXT NOT NULL
) STRICT;
INSERT INTO "tenants" VALUES('acme','{"name":"acme","templates":null,"max_leases":3,"rate":0,"created_at":"2027-01-02T12:00:00Z","keys":[{"id":"key-00","sha256":"00ff","created_at":"2027-01-02T12:00:00Z"}]}');
CREATE TABLE usage (
    tenant       TEXT NOT NULL,
    day          TEXT NOT NULL,
    subject      TEXT NOT NULL,
    template     TEXT NOT NULL,
    leases       INTEGER NOT NULL,
    microseconds INTEGER NOT NULL,
    PRIMARY KEY (tenant, day, subject, template)
) STRICT, WITHOUT ROWID;
INSERT INTO "usage" VALUES('acme','2027-01-02','alice','default',1,60000000);
CREATE INDEX leases_by_tenant ON leases (tenant, id);
CREATE INDEX leases_unfinished ON leases (id) WHERE state != 'ended';
CREATE UNIQUE INDEX leases_by_key ON leases (tenant, idempotency_key) WHERE idempotency_key != '';
CREATE INDEX leases_to_prune ON leases (has_outputs, retain_until, bytes) WHERE state = 'ended';
COMMIT;
PRAGMA user_version = 2;
