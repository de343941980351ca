-- Charges as reports read them. Each has one date: the day of its recording, in the zone that its tenant had then.

-- `stored_at` orders the charges of one instant as they were written.
CREATE OR REPLACE VIEW holdkeeper.detailed_charge AS
SELECT at, day, tenant_id COLLATE "C" AS tenant_id, also, amount, kind, hold_id, reference, ctid AS stored_at,
       CASE WHEN hold_id IS NOT NULL THEN (SELECT metadata FROM holdkeeper.hold WHERE id = charge.hold_id)
            ELSE (SELECT metadata FROM holdkeeper.receipt
                  WHERE (reference, tenant_id, op) = (charge.reference, charge.tenant_id, charge.kind)) END AS metadata,
       CASE WHEN kind IN ('refund', 'adjust') THEN (
           SELECT note FROM holdkeeper.receipt
           WHERE (reference, tenant_id, op) = (charge.reference, charge.tenant_id, charge.kind)) END AS note
FROM holdkeeper.charge;

CREATE OR REPLACE VIEW holdkeeper.charges AS
SELECT at, tenant_id COLLATE "default" AS tenant_id, also, amount, kind, hold_id, reference, metadata, day
FROM holdkeeper.detailed_charge;

-- Each charge once for each of its budgets, of which it has at most 8. Each branch has an index by day, budget and
-- time, so a query must name its days one by one.
CREATE OR REPLACE VIEW holdkeeper.budget_charge AS
SELECT tenant_id AS budget_id, * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[1] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[2] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[3] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[4] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[5] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[6] COLLATE "C", * FROM holdkeeper.detailed_charge
UNION ALL SELECT also[7] COLLATE "C", * FROM holdkeeper.detailed_charge;

-- The days from `first_day` to `last_day`, but for those before the ledger's first charge and after its last.
CREATE OR REPLACE FUNCTION holdkeeper.charge_days(first_day date, last_day date) RETURNS date[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT min(day), max(day) INTO first_day, last_day FROM holdkeeper.charge WHERE day BETWEEN first_day AND last_day;
    RETURN ARRAY(SELECT first_day + number FROM generate_series(0, last_day - first_day) number);
END $$;

-- No zone is a whole day away from UTC, so whatever happens at `at` is dated within a day of this.
CREATE OR REPLACE FUNCTION holdkeeper.utc_day(at timestamptz) RETURNS date
LANGUAGE sql IMMUTABLE AS $$ SELECT (at AT TIME ZONE 'UTC')::date $$;

-- With NULL for `prefixes`, every name has one.
CREATE OR REPLACE FUNCTION holdkeeper.has_prefix(name text, prefixes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT prefixes IS NULL OR name ^@ ANY (prefixes) $$;

-- NULL if there can be a report on this name, and otherwise the refusal. A deleted budget still has its history.
CREATE OR REPLACE FUNCTION holdkeeper.report_refusal(tenant text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF tenant IS NULL OR EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = tenant) THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT answer FROM holdkeeper.balance_of(tenant) answer WHERE answer ->> 'status' <> 'ok');
END $$;
