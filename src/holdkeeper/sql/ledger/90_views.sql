-- What users and reports read.

CREATE OR REPLACE VIEW holdkeeper.charges AS
SELECT at, tenant_id, also, amount, kind, hold_id, reference FROM holdkeeper.charge;

-- These two stand among the host's own tables, where an ORM may drop them. So nothing of holdkeeper's uses them.
CREATE SCHEMA IF NOT EXISTS @host@;
CREATE OR REPLACE VIEW @host@.cost_ledger_hold AS SELECT * FROM holdkeeper.hold;
CREATE OR REPLACE VIEW @host@.cost_ledger AS SELECT * FROM holdkeeper.daily_total;

-- A view reads with its owner's rights, which would get round a host's row-level security on the table behind it.
DO $$
BEGIN
    IF (SELECT relrowsecurity FROM pg_class WHERE oid = 'holdkeeper.hold'::regclass) THEN
        ALTER VIEW @host@.cost_ledger_hold SET (security_invoker);
    END IF;
    IF (SELECT relrowsecurity FROM pg_class WHERE oid = 'holdkeeper.daily_total'::regclass) THEN
        ALTER VIEW @host@.cost_ledger SET (security_invoker);
    END IF;
EXCEPTION WHEN invalid_parameter_value THEN
    RAISE 'row-level security on cost_ledger_hold or cost_ledger needs PostgreSQL 15 or later';
END $$;
