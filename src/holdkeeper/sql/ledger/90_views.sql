-- What users and reports read.

-- Its first columns are those of a call's result.
CREATE OR REPLACE VIEW holdkeeper.holds AS
SELECT id AS hold_id, tenant_id AS tenant, also, idempotency_key AS reference, estimated_usd AS amount, charged, state,
       created_at AS held_at, expires_at, coalesce(settled_at, reconciled_at) AS settled_at, refund_reason, metadata,
       ttl_seconds, (SELECT holdkeeper.clock()) AS at,
       holdkeeper.reserved(hold) AS reserved, holdkeeper.net_cost(hold) AS net_cost, version,
       CASE WHEN holdkeeper.is_covered(hold, ARRAY(SELECT prefix FROM holdkeeper.policy)) THEN (
           SELECT prefix FROM holdkeeper.policy WHERE holdkeeper.is_covered(hold, ARRAY[prefix])
           ORDER BY length(prefix) DESC LIMIT 1) END AS covered_by
FROM holdkeeper.hold hold;

-- Every budget as it is now, by its cap with the least available.
CREATE OR REPLACE VIEW holdkeeper.budgets AS
SELECT stored.tenant_id AS tenant, trim_scale(budget.cap) AS cap, trim_scale(budget.spent) AS spent,
       trim_scale(budget.held) AS held, trim_scale(holdkeeper.available(budget)) AS available,
       holdkeeper.day_start(budget, budget.first_day) AS period_start,
       holdkeeper.resets_at(budget) AS resets_at,
       budget.period, budget.timezone, budget.prepaid, budget.also, budget.mode, stored.own ->> 'label' AS label,
       CASE WHEN budget.default_version IS NOT NULL THEN budget.follows END AS follows, stored.own, budget.settings,
       stored.is_synced, holdkeeper.balance_json(budget) AS balance
FROM holdkeeper.budget stored, holdkeeper.as_of(stored, (SELECT holdkeeper.clock()), false) budget
WHERE (stored.defined OR stored.follows IS NOT NULL) AND budget.defined;

-- Every grant of credit as it is now. `number` orders a budget's grants, the oldest first.
CREATE OR REPLACE VIEW holdkeeper.grants AS
SELECT budget.tenant_id AS tenant, number, reference, category, amount, trim_scale(used) AS used,
       trim_scale(expired) AS expired, trim_scale(taken_back) AS taken_back,
       trim_scale(amount - used - expired - taken_back) AS remaining, granted_at, expires_at, priority
FROM holdkeeper.budget, holdkeeper.grants_of(budget, (SELECT holdkeeper.clock()))
WHERE EXISTS (SELECT FROM holdkeeper.credit_account WHERE tenant_id = budget.tenant_id);

CREATE OR REPLACE VIEW holdkeeper.defaults AS SELECT prefix, settings, is_synced FROM holdkeeper.budget_default;

CREATE OR REPLACE VIEW holdkeeper.refusals AS
SELECT tenant_id AS tenant, day, refused, observed FROM holdkeeper.refusal_count;

CREATE OR REPLACE VIEW holdkeeper.daily_spend AS
SELECT tenant_id AS tenant, period AS day, trim_scale(spent_usd) AS spent FROM holdkeeper.daily_total;

-- The audit records about budgets, carried, sealed or neither, with one for each expiry. `place` gives their order.
CREATE OR REPLACE VIEW holdkeeper.records AS
SELECT place, 'epoch'::timestamptz + ts_ns / 1000 * interval '1 us' AS at, substr(extra ->> 'kind', 4) AS kind,
       extra ->> 'tenant_id' AS tenant,
       CASE WHEN extra ? 'also' THEN ARRAY(SELECT jsonb_array_elements_text(extra -> 'also')) ELSE '{}' END AS also,
       (extra ->> 'hold_id')::uuid AS hold_id,
       CASE WHEN extra ->> 'kind' = 'ai.hold_expired' THEN 'expired' ELSE extra ->> 'state' END AS state,
       (extra ->> 'amount_usd')::numeric AS amount,
       coalesce((extra ->> 'held_change_usd')::numeric, -(extra ->> 'refund_amount_usd')::numeric) AS held_change,
       (extra ->> 'charge_usd')::numeric AS charge, extra -> 'budget' AS settings,
       (extra ->> 'expires_at')::timestamptz AS expires_at, extra -> 'credit' AS credit,
       (extra ->> 'hold_id') COLLATE "C" AS hold_key,  -- the hold's id as the indexes have it
       (extra ->> 'pruned_hold_id')::uuid AS pruned_hold_id
FROM holdkeeper.every_record
WHERE extra ? 'tenant_id' AND extra ->> 'kind' NOT IN ('ai.hold_expired_started', 'ai.hold_expired_completed');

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
