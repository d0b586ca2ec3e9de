-- What was added to format 2. A release that knows nothing of it can still use the file, so
-- an upgrade can be taken back: the triggers keep the sums, and the next start weighs the rest.

-- Once output_bytes is set, has_outputs says whether any output is stored.
ALTER TABLE leases ADD COLUMN output_bytes INTEGER;
CREATE INDEX leases_to_weigh ON leases (id) WHERE state = 'ended' AND has_outputs = 1 AND output_bytes IS NULL;
CREATE INDEX leases_to_shed ON leases (tenant, retain_until, bytes) WHERE state = 'ended' AND has_outputs = 0;
CREATE INDEX audit_by_tenant ON audit (tenant, about_lease);

-- The sums over each tenant's ended leases.
CREATE TABLE holdings (
    tenant       TEXT NOT NULL,
    has_outputs  INTEGER NOT NULL,
    bytes        INTEGER NOT NULL,
    output_bytes INTEGER NOT NULL,
    PRIMARY KEY (tenant, has_outputs)
) STRICT, WITHOUT ROWID;
INSERT INTO holdings SELECT tenant, has_outputs, SUM(bytes), 0 FROM leases WHERE state = 'ended' GROUP BY 1, 2;

CREATE TRIGGER holdings_on_update AFTER UPDATE ON leases WHEN new.state = 'ended' BEGIN
    UPDATE holdings SET bytes = bytes - old.bytes, output_bytes = output_bytes - COALESCE(old.output_bytes, 0)
        WHERE old.state = 'ended' AND tenant = old.tenant AND has_outputs = old.has_outputs;
    INSERT INTO holdings VALUES (new.tenant, new.has_outputs, new.bytes, COALESCE(new.output_bytes, 0))
        ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes, output_bytes = output_bytes + excluded.output_bytes;
END;
CREATE TRIGGER holdings_on_delete AFTER DELETE ON leases WHEN old.state = 'ended' BEGIN
    UPDATE holdings SET bytes = bytes - old.bytes, output_bytes = output_bytes - COALESCE(old.output_bytes, 0)
        WHERE tenant = old.tenant AND has_outputs = old.has_outputs;
END;
