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

-- True if it was taken against a prepaid budget. When credit lapses, the index finds that budget's open holds.
ALTER TABLE holdkeeper.hold ADD is_on_credit boolean NOT NULL DEFAULT false;
CREATE INDEX hold_open_on_credit ON holdkeeper.hold USING gin ((tenant_id || also)) WITH (fastupdate = off)
    WHERE is_on_credit AND (state = 'held') IS TRUE;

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

-- An index of a large table says IF NOT EXISTS, since `migrate` builds it ahead of this script, while calls go on.

-- A give-back undoes its hold's charges, the latest first. Those of version 1 have only their times to order them.
ALTER TABLE holdkeeper.charge ADD hold_version integer;
CREATE INDEX IF NOT EXISTS charge_by_hold ON holdkeeper.charge (hold_id);

-- A charge has one index entry for each of its budgets, which gives that budget's charges of a day in order of time.
-- One index over the array could not give that order. The first also serves reports on all tenants.
CREATE INDEX IF NOT EXISTS charge_by_tenant ON holdkeeper.charge (day, tenant_id COLLATE "C", at);
CREATE INDEX IF NOT EXISTS charge_by_also_1 ON holdkeeper.charge (day, (also[1]) COLLATE "C", at)
    WHERE also[1] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_2 ON holdkeeper.charge (day, (also[2]) COLLATE "C", at)
    WHERE also[2] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_3 ON holdkeeper.charge (day, (also[3]) COLLATE "C", at)
    WHERE also[3] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_4 ON holdkeeper.charge (day, (also[4]) COLLATE "C", at)
    WHERE also[4] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_5 ON holdkeeper.charge (day, (also[5]) COLLATE "C", at)
    WHERE also[5] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_6 ON holdkeeper.charge (day, (also[6]) COLLATE "C", at)
    WHERE also[6] IS NOT NULL;
CREATE INDEX IF NOT EXISTS charge_by_also_7 ON holdkeeper.charge (day, (also[7]) COLLATE "C", at)
    WHERE also[7] IS NOT NULL;
DROP INDEX IF EXISTS holdkeeper.charge_by_day;
CREATE INDEX IF NOT EXISTS receipt_by_tenant ON holdkeeper.receipt (tenant_id, op, at)
    WHERE op IN ('grant', 'adjust', 'refund');

-- What counts against each budget's caps, by quarter of an hour. In every time zone, a day starts on a quarter.
-- Unlike daily_total, it has a give-back in the quarters of the charges that it undid.
CREATE TABLE holdkeeper.quarter_total (
    tenant_id text COLLATE "C" NOT NULL,
    starts_at timestamptz NOT NULL,
    spent     numeric NOT NULL,
    backdated numeric NOT NULL DEFAULT 0  -- what that has added to `spent`; the rest was recorded in this quarter
) WITH (fillfactor = 70);

-- What still stands of a hold's charge is how far it raised the lowest cost that the hold has had since.
WITH lowered AS (
    SELECT *, sum(amount) OVER (PARTITION BY hold_id ORDER BY at, amount DESC ROWS UNBOUNDED PRECEDING) AS cost,
           row_number() OVER (PARTITION BY hold_id ORDER BY at, amount DESC) AS place
    FROM holdkeeper.charge WHERE hold_id IN (SELECT hold_id FROM holdkeeper.charge WHERE amount < 0)
), since AS (
    SELECT *, min(cost) OVER (PARTITION BY hold_id ORDER BY place DESC) AS lowest FROM lowered
), counted AS (
    SELECT date_bin('15 minutes', at, 'epoch') AS starts_at, tenant_id, also, sum(amount) AS amount,
           false AS is_backdated
    FROM holdkeeper.charge GROUP BY 1, 2, 3
    UNION ALL
    SELECT date_bin('15 minutes', at, 'epoch'), tenant_id, also,
           lowest - lag(lowest, 1, 0) OVER (PARTITION BY hold_id ORDER BY place) - amount, true
    FROM since
)
INSERT INTO holdkeeper.quarter_total (tenant_id, starts_at, spent, backdated)
SELECT name, starts_at, sum(amount), coalesce(sum(amount) FILTER (WHERE is_backdated), 0)
FROM counted, unnest(tenant_id || also) name GROUP BY name, starts_at;
ALTER TABLE holdkeeper.quarter_total ADD PRIMARY KEY (tenant_id, starts_at);

-- A budget's `own` settings are those that were set on it. With its default's they make `settings`, from which the
-- columns that calls read are filled.
ALTER TABLE holdkeeper.budget
    ADD own             jsonb NOT NULL DEFAULT '{}',
    ADD follows         text COLLATE "C",            -- its default's prefix
    ADD default_version uuid,                        -- that `settings` were made with
    ADD settings        jsonb NOT NULL DEFAULT '{}',
    ADD is_synced       boolean NOT NULL DEFAULT false,  -- a sync made it, so a later one may prune it
    ADD mode            text NOT NULL DEFAULT 'enforce',
    ADD earlier_mode    text,                        -- its own mode before its block, which `unblock` gives back
    ADD other_caps      jsonb,                       -- all but the one with the least available; see caps_of()
    ADD warn_from       numeric,                     -- the value of `spent` at which an event may be due
    ADD used_at         timestamptz,
    -- What it was charged in the last quarter of an hour in which it changed. A later one moves this to quarter_total.
    ADD quarter         timestamptz NOT NULL DEFAULT 'epoch',
    ADD quarter_spent   numeric NOT NULL DEFAULT 0,
    ADD renews_at       timestamptz,                 -- of its allowance
    ADD has_kept_credit boolean NOT NULL DEFAULT false,
    -- Its totals are right between these two. After that, or after a change of settings, they are summed afresh.
    ADD current_from    timestamptz NOT NULL DEFAULT '-infinity',
    ADD current_until   timestamptz NOT NULL DEFAULT '-infinity';

-- Writing every row also fails any call from a snapshot that is older than this migration.
-- UTC and no links are what version 1 gave a budget unasked, so they are not its own, and a default can replace them.
UPDATE holdkeeper.budget SET (own, settings) = (
    SELECT CASE WHEN defined THEN named ELSE '{}' END,
           CASE WHEN NOT defined THEN '{}' ELSE
               '{"caps": {"lifetime": "0"}, "prepaid": false, "mode": "enforce", "timezone": "UTC", "also": []}'
               || named END
    FROM (SELECT jsonb_strip_nulls(jsonb_build_object('timezone', nullif(timezone, 'UTC'), 'also', nullif(also, '{}')))
                 || CASE WHEN prepaid THEN '{"prepaid": true}'
                         ELSE jsonb_build_object('caps', jsonb_build_object(period, trim_scale(cap)::text)) END
         ) version_1(named));

CREATE INDEX budget_by_link ON holdkeeper.budget USING gin ((own -> 'also')) WITH (fastupdate = off)
    WHERE own ? 'also';
CREATE INDEX budget_by_default ON holdkeeper.budget (follows, tenant_id) WHERE follows IS NOT NULL;

CREATE TABLE holdkeeper.budget_default (
    prefix    text COLLATE "C" PRIMARY KEY,
    settings  jsonb NOT NULL,
    version   uuid NOT NULL,  -- new with each change, which is how its followers notice
    is_synced boolean NOT NULL
);

-- A grant on a capped budget raises the caps of the periods that it lies in.
CREATE TABLE holdkeeper.granted (
    tenant_id text COLLATE "C" NOT NULL,
    at        timestamptz NOT NULL,
    day       date NOT NULL,  -- in the budget's time zone
    amount    numeric NOT NULL
);
CREATE INDEX granted_by_budget ON holdkeeper.granted (tenant_id, at);

-- One row for each budget that has ever had credit or an allowance. Plain calls never touch it.
CREATE TABLE holdkeeper.credit_account (
    tenant_id     text COLLATE "C" PRIMARY KEY,
    cap           numeric NOT NULL,      -- granted, less negative grants and what has expired
    used          numeric NOT NULL,      -- how much of the budget's spend its grants have paid
    to_take_back  numeric NOT NULL,      -- of negative grants, what no grant has paid yet
    last_grant    integer NOT NULL,
    timezone      text NOT NULL,         -- the budget's when this was stored, so a later change redates nothing
    due_at        timestamptz,           -- its next expiry or renewal
    current_until timestamptz NOT NULL,  -- that, or its next midnight
    -- Its allowance, if it has `renews_at`.
    allowance     jsonb,                 -- the terms of the next renewal; NULL if it stops there
    starts_at     timestamptz,
    anchor        timestamp,             -- the local time that anniversaries are counted from
    anchor_every  text,
    renewal       integer,               -- which anniversary `renews_at` is; 0 until the first grant
    renews_at     timestamptz
) WITH (fillfactor = 70);
CREATE INDEX credit_account_due ON holdkeeper.credit_account (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE holdkeeper.credit_grant (
    tenant_id  text COLLATE "C" NOT NULL,
    number     integer NOT NULL,            -- from 1, for each budget; 0 has what was given back beyond all costs
    reference  text COLLATE "C" NOT NULL,
    is_renewal boolean NOT NULL,
    terms      jsonb,                       -- as its call gave them, to tell a replay from a conflict
    category   text,
    priority   integer NOT NULL,
    granted_at timestamptz NOT NULL,
    expires_at timestamptz,                 -- a rollover or end_grant moves it
    amount     numeric NOT NULL,
    used       numeric NOT NULL DEFAULT 0,
    expired    numeric NOT NULL DEFAULT 0,
    taken_back numeric NOT NULL DEFAULT 0,
    live       numeric NOT NULL DEFAULT 0,  -- the rest, but for what holds keep
    PRIMARY KEY (tenant_id, number)
);
-- As one value, or a plan that was made while the table was small could mistake this index for the primary key.
CREATE INDEX credit_grant_by_reference ON holdkeeper.credit_grant ((ARRAY[tenant_id, reference]));
CREATE INDEX credit_grant_live ON holdkeeper.credit_grant (tenant_id, priority, expires_at, number) WHERE live > 0;

-- All that has happened to credit. Its kinds:
--   granted, renewed  a grant is made, by a call or by the allowance
--   used              it pays for costs, or if negative, gets some back
--   debited           a negative grant, in full and of no grant
--   taken_back        it pays for negative grants
--   ended             end_grant, with no amount
--   kept, expired     it lapses, for a hold or for good
CREATE TABLE holdkeeper.credit_move (
    tenant_id    text COLLATE "C" NOT NULL,
    at           timestamptz NOT NULL,
    id           bigint GENERATED BY DEFAULT AS IDENTITY,  -- negative for those of version 1
    day          date NOT NULL,  -- in the budget's time zone
    kind         text NOT NULL,
    grant_number integer,
    amount       numeric NOT NULL,
    expires_at   timestamptz,    -- of that credit, as it stood then
    hold_id      uuid,           -- that keeps that credit
    reference    text,           -- of a negative grant
    PRIMARY KEY (tenant_id, at, id)
);

-- The `used` moves that no give-back has undone, as a stack. Each reaches to the next, and the last to the account's
-- `used`.
CREATE TABLE holdkeeper.credit_draw (
    tenant_id    text COLLATE "C" NOT NULL,
    used_before  numeric NOT NULL,
    grant_number integer NOT NULL,
    expires_at   timestamptz,  -- what is given back from then on expires
    PRIMARY KEY (tenant_id, used_before)
);

-- Credit that has lapsed, but for one open hold.
CREATE TABLE holdkeeper.kept_credit (
    tenant_id    text COLLATE "C" NOT NULL,
    hold_id      uuid NOT NULL,
    grant_number integer NOT NULL,
    lapsed_at    timestamptz NOT NULL,
    id           bigint GENERATED ALWAYS AS IDENTITY,  -- the order in which the hold uses it
    amount       numeric NOT NULL,
    PRIMARY KEY (tenant_id, hold_id, grant_number, lapsed_at)
);

-- Version 1's credit becomes grants that never expire. Its moves are worked out here, and have no audit records but
-- those of the calls. Think of a budget's credit as a pile: a grant adds the stretch from `bottom` to `top`, a negative
-- grant takes from the top, and costs use it from 0 upwards. `lowest` is the lowest that the top has been since.
CREATE TABLE holdkeeper.pile AS
WITH stacked AS (
    SELECT tenant_id, reference, at, amount, row_number() OVER in_order AS place, sum(amount) OVER in_order AS top,
           CASE WHEN amount >= 0 THEN count(*) FILTER (WHERE amount >= 0) OVER in_order END::integer AS number
    FROM holdkeeper.receipt WHERE op = 'grant'
    WINDOW in_order AS (PARTITION BY tenant_id ORDER BY at, amount < 0, reference)
)
SELECT *, top - amount AS bottom, min(top) OVER (PARTITION BY tenant_id ORDER BY place DESC) AS lowest FROM stacked;

INSERT INTO holdkeeper.credit_move (id, tenant_id, at, day, kind, grant_number, amount, reference)
WITH spend AS (
    SELECT tenant_id, spent_usd, sum(spent_usd) OVER (PARTITION BY tenant_id ORDER BY day.period) AS total,
           least((day.period + 1)::timestamp AT TIME ZONE timezone - interval '1 us', now()) AS at
    FROM holdkeeper.daily_total day JOIN holdkeeper.budget USING (tenant_id) WHERE prepaid
), moves(tenant_id, at, stage, kind, number, amount, reference) AS (
    SELECT tenant_id, at, 1, CASE WHEN amount < 0 THEN 'debited' ELSE 'granted' END, number, abs(amount),
           CASE WHEN amount < 0 THEN reference END
    FROM holdkeeper.pile
    UNION ALL  -- what a grant pays of earlier negative ones
    SELECT tenant_id, at, 2, 'taken_back', number, least(top, 0) - bottom, NULL
    FROM holdkeeper.pile WHERE amount > 0 AND bottom < 0
    UNION ALL  -- and of later ones
    SELECT g.tenant_id, n.at, 2, 'taken_back', g.number, greatest(
        least(g.top, min(n.top) OVER (PARTITION BY g.tenant_id, g.place ORDER BY n.place
                                      ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
        - greatest(n.top, g.bottom, 0), 0), NULL
    FROM holdkeeper.pile g JOIN holdkeeper.pile n ON n.tenant_id = g.tenant_id AND n.place > g.place
    WHERE g.amount > 0 AND n.amount < 0
    UNION ALL  -- each day's costs, from what the negative grants have left
    SELECT tenant_id, greatest(g.at, spend.at), 3, 'used', number,
           greatest(least(total, lowest), bottom, 0) - greatest(least(total - spent_usd, lowest), bottom, 0), NULL
    FROM holdkeeper.pile g JOIN spend USING (tenant_id)
    WHERE g.amount > 0 AND (total > bottom OR total - spent_usd > bottom)
)
SELECT -row_number() OVER (ORDER BY at DESC, stage DESC, number DESC), tenant_id, at, at AT TIME ZONE timezone, kind,
       number, trim_scale(amount), reference
FROM moves JOIN holdkeeper.budget USING (tenant_id) WHERE amount <> 0 OR stage = 1;

INSERT INTO holdkeeper.credit_grant (
    tenant_id, number, reference, is_renewal, terms, priority, granted_at, amount, used, taken_back, live)
SELECT tenant_id, number, reference, false, '{}', 50, at, amount, used, taken_back, amount - used - taken_back
FROM holdkeeper.pile JOIN (
    SELECT tenant_id, grant_number AS number, sum(CASE WHEN kind = 'used' THEN amount ELSE 0 END) AS used,
           sum(CASE WHEN kind = 'taken_back' THEN amount ELSE 0 END) AS taken_back
    FROM holdkeeper.credit_move GROUP BY 1, 2) totals USING (tenant_id, number);

INSERT INTO holdkeeper.credit_draw (tenant_id, used_before, grant_number)
SELECT tenant_id, sum(used) OVER (PARTITION BY tenant_id ORDER BY number) - used, number
FROM holdkeeper.credit_grant WHERE used > 0;

INSERT INTO holdkeeper.credit_account (tenant_id, cap, used, to_take_back, last_grant, timezone, current_until)
SELECT tenant_id, sum(amount), coalesce(min(used), 0), greatest(-sum(amount), 0), count(number), min(timezone),
       'infinity'
FROM holdkeeper.pile JOIN holdkeeper.budget USING (tenant_id)
LEFT JOIN (SELECT tenant_id, sum(used) AS used FROM holdkeeper.credit_grant GROUP BY 1) totals USING (tenant_id)
GROUP BY tenant_id;
DROP TABLE holdkeeper.pile;

-- For adjustments.
ALTER TABLE holdkeeper.receipt ADD also text[], ADD metadata jsonb;

CREATE TABLE holdkeeper.refusal_count (
    tenant_id   text COLLATE "C" NOT NULL,
    day         date NOT NULL,    -- in the budget's time zone
    refused     bigint NOT NULL,
    observed    bigint NOT NULL,  -- admitted, since the budget was only observing
    last_at     timestamptz,      -- of the last call that it refused
    last_amount numeric,
    PRIMARY KEY (tenant_id, day)
) WITH (fillfactor = 70);
CREATE INDEX refusal_count_by_day ON holdkeeper.refusal_count (day);

-- What a budget's events remember, so that each is made once.
CREATE TABLE holdkeeper.event_mark (
    tenant_id text COLLATE "C" NOT NULL,
    subject   text NOT NULL,  -- such as "day 80%"
    first_day date NOT NULL,  -- of the period that it holds for
    threshold numeric,        -- of a warning: the amount that its percentage stood for
    PRIMARY KEY (tenant_id, subject)
);

CREATE TABLE holdkeeper.event (
    seq             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id              uuid NOT NULL DEFAULT gen_random_uuid(),
    at              timestamptz NOT NULL,
    type            text NOT NULL,
    tenant_id       text COLLATE "C" NOT NULL,
    data            jsonb NOT NULL,
    delivery        text NOT NULL DEFAULT 'pending',           -- then delivered, failed or unsent
    attempts        int NOT NULL DEFAULT 0,
    last_attempt_at timestamptz,
    next_attempt_at timestamptz NOT NULL DEFAULT '-infinity',  -- the default sorts new events before retries
    claimed_until   timestamptz,                               -- while a daemon is sending it
    last_error      text
);
CREATE INDEX event_due ON holdkeeper.event (next_attempt_at, seq) WHERE delivery = 'pending';
CREATE INDEX event_failed ON holdkeeper.event (at) WHERE delivery = 'failed';
CREATE INDEX event_by_budget ON holdkeeper.event (tenant_id, seq);

-- It has its one row once a daemon has had a webhook's URL. The URL is a secret, and is not stored.
CREATE TABLE holdkeeper.webhook (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    seen_at     timestamptz NOT NULL  -- when a daemon with a URL last looked for events
);

-- A revoked key keeps its row, so that its name is not used again.
CREATE TABLE holdkeeper.api_key (
    name       text COLLATE "C" PRIMARY KEY,
    digest     bytea NOT NULL,   -- the SHA-256 of its secret
    can        text NOT NULL,
    prefixes   text[] NOT NULL,  -- with none, it reaches every tenant
    created_at timestamptz NOT NULL,
    revoked_at timestamptz
);

-- What pruned charges add up to, by budget and day. The name '' has the own charges of all budgets that were erased.
CREATE TABLE holdkeeper.pruned_total (
    tenant_id   text COLLATE "C" NOT NULL,
    day         date NOT NULL,
    spent       numeric NOT NULL,  -- by the budget's own zone, like daily_total
    -- The rest go by the charges' dates, like reports.
    charged     numeric NOT NULL,
    charges     bigint NOT NULL,
    own_charged numeric NOT NULL,  -- these two leave out its members
    own_charges bigint NOT NULL,
    last_at     timestamptz,       -- of the last of these charges
    PRIMARY KEY (tenant_id, day)
);
-- Only reports on all budgets state this condition, so no query on one budget can be planned with this index.
CREATE INDEX pruned_total_by_day ON holdkeeper.pruned_total (day) WHERE charges + own_charges > 0;

-- The moves of credit of budgets that were erased, added up under no name.
CREATE TABLE holdkeeper.erased_credit (
    day      date NOT NULL,
    category text,
    kind     text NOT NULL,
    amount   numeric NOT NULL
);

-- What the SQL functions on budgets return. A host's own objects may depend on these, so they are made only once.
CREATE TYPE holdkeeper.balance_result AS (
    status text, message text, cap numeric, spent numeric, held numeric, available numeric, period text,
    period_start timestamptz, resets_at timestamptz, mode text, by_period jsonb
);
CREATE TYPE holdkeeper.change_result AS (status text, message text, changed boolean);

-- These types now belong with the functions that use them.
DROP TYPE IF EXISTS holdkeeper.call CASCADE;
DROP TYPE IF EXISTS holdkeeper.change CASCADE;

-- Version 1's functions that are gone, or have other arguments.
DROP FUNCTION IF EXISTS
    holdkeeper.apply, holdkeeper.apply_one, holdkeeper.apply_verdicts, holdkeeper.set_budget, holdkeeper.lock_budgets,
    holdkeeper.wait_for_budget, holdkeeper.lock_holds, holdkeeper.reach, holdkeeper.answer, holdkeeper.refusal,
    holdkeeper.over_budget, holdkeeper.unknown_tenant, holdkeeper.without_budget, holdkeeper.without_hold,
    holdkeeper.link_problem, holdkeeper.settings_problem, holdkeeper.period_has, holdkeeper.apply_after_wait;
