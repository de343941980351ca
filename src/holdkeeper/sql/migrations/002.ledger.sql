-- The holds and the daily totals move into holdkeeper's schema, where no ORM takes them for its own. They stay the same
-- tables, so a host's foreign keys, triggers and views follow them. Views take over their old names.

LOCK TABLE @host@.cost_ledger_hold, holdkeeper.budget, @host@.cost_ledger, holdkeeper.charge;

ALTER TABLE @host@.cost_ledger_hold SET SCHEMA holdkeeper;
ALTER TABLE holdkeeper.cost_ledger_hold RENAME TO hold;
ALTER INDEX IF EXISTS holdkeeper.cost_ledger_hold_pkey RENAME TO hold_pkey;
ALTER INDEX IF EXISTS holdkeeper.cost_ledger_hold_idempotency_key_tenant_id_key RENAME TO hold_by_reference;
ALTER INDEX IF EXISTS holdkeeper.cost_ledger_hold_leases RENAME TO hold_by_lease_end;
ALTER INDEX IF EXISTS holdkeeper.cost_ledger_hold_open RENAME TO hold_open_by_age;

ALTER TABLE @host@.cost_ledger SET SCHEMA holdkeeper;
ALTER TABLE holdkeeper.cost_ledger RENAME TO daily_total;
ALTER INDEX IF EXISTS holdkeeper.cost_ledger_pkey RENAME TO daily_total_pkey;

-- True until a call other than its own reserve has changed or renewed it. Only such a hold can be withdrawn.
ALTER TABLE holdkeeper.hold ADD is_unused boolean NOT NULL DEFAULT false;

CREATE VIEW @host@.cost_ledger_hold AS SELECT * FROM holdkeeper.hold;
CREATE VIEW @host@.cost_ledger AS SELECT * FROM holdkeeper.daily_total;

-- Whoever had a right under an old name keeps it.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, view_name,
                      CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                      CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM (VALUES ('holdkeeper.hold'::regclass, $name$@host@.cost_ledger_hold$name$),
                     ('holdkeeper.daily_total', $name$@host@.cost_ledger$name$)) moved(table_id, view_name),
             LATERAL (SELECT relacl AS rights, '' AS columns FROM pg_class WHERE oid = table_id
                      UNION ALL
                      SELECT attacl, format('(%I)', attname) FROM pg_attribute
                      WHERE attrelid = table_id AND attnum > 0 AND NOT attisdropped) granted,
             aclexplode(rights)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- A give-back undoes its hold's charges, the latest first. Those of version 1 have only their times to order them.
ALTER TABLE holdkeeper.charge ADD hold_version integer;
CREATE INDEX charge_by_hold ON holdkeeper.charge (hold_id);

-- What counts against each budget's caps, by quarter of an hour. In every time zone, a day starts on a quarter.
-- Unlike daily_total, it has a give-back in the quarters of the charges that it undid.
CREATE TABLE holdkeeper.quarter_total (
    tenant_id text COLLATE "C" NOT NULL,
    starts_at timestamptz NOT NULL,
    spent     numeric NOT NULL
) WITH (fillfactor = 70);

-- What still stands of a hold's charge is how far it raised the lowest cost that the hold has had since.
WITH lowered AS (
    SELECT *, sum(amount) OVER (PARTITION BY hold_id ORDER BY at, amount DESC ROWS UNBOUNDED PRECEDING) AS cost,
           row_number() OVER (PARTITION BY hold_id ORDER BY at, amount DESC) AS place
    FROM holdkeeper.charge WHERE hold_id IN (SELECT hold_id FROM holdkeeper.charge WHERE amount < 0)
), since AS (
    SELECT *, min(cost) OVER (PARTITION BY hold_id ORDER BY place DESC) AS lowest FROM lowered
), counted AS (
    SELECT date_bin('15 minutes', at, 'epoch') AS starts_at, tenant_id, also, sum(amount) AS amount
    FROM holdkeeper.charge GROUP BY 1, 2, 3
    UNION ALL
    SELECT date_bin('15 minutes', at, 'epoch'), tenant_id, also,
           lowest - lag(lowest, 1, 0) OVER (PARTITION BY hold_id ORDER BY place) - amount
    FROM since
)
INSERT INTO holdkeeper.quarter_total (tenant_id, starts_at, spent)
SELECT name, starts_at, sum(amount) FROM counted, unnest(tenant_id || also) name GROUP BY name, starts_at;
ALTER TABLE holdkeeper.quarter_total ADD PRIMARY KEY (tenant_id, starts_at);

-- For finding the budgets that count against a given one.
CREATE INDEX budget_by_link ON holdkeeper.budget USING gin (also) WITH (fastupdate = off) WHERE also <> '{}';

-- Each budget's spend is summed afresh at its next use. Writing the rows also fails any call from an older snapshot.
UPDATE holdkeeper.budget SET end_day = '-infinity';

-- These types now belong with the functions that use them.
DROP TYPE IF EXISTS holdkeeper.call CASCADE;
DROP TYPE IF EXISTS holdkeeper.change CASCADE;

-- Version 1's functions that are gone, or have other arguments.
DROP FUNCTION IF EXISTS
    holdkeeper.apply, holdkeeper.apply_one, holdkeeper.apply_verdicts, holdkeeper.set_budget, holdkeeper.lock_budgets,
    holdkeeper.wait_for_budget, holdkeeper.lock_holds, holdkeeper.reach, holdkeeper.answer, holdkeeper.refusal,
    holdkeeper.over_budget, holdkeeper.unknown_tenant, holdkeeper.without_budget, holdkeeper.without_hold;
