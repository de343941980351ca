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

CREATE TABLE holdkeeper.granted (
    tenant_id text COLLATE "C" NOT NULL,
    at        timestamptz NOT NULL,
    amount    numeric NOT NULL,
    is_credit boolean NOT NULL  -- of a prepaid budget; otherwise it raises the caps of the periods that it lies in
);
INSERT INTO holdkeeper.granted (tenant_id, at, amount, is_credit)
SELECT tenant_id, at, amount, true FROM holdkeeper.receipt WHERE op = 'grant';
CREATE INDEX granted_by_budget ON holdkeeper.granted (tenant_id, at);

-- For adjustments.
ALTER TABLE holdkeeper.receipt ADD also text[], ADD metadata jsonb;

CREATE TABLE holdkeeper.refusal_count (
    tenant_id text COLLATE "C" NOT NULL,
    day       date NOT NULL,    -- in the budget's time zone
    refused   bigint NOT NULL,
    observed  bigint NOT NULL,  -- admitted, since the budget was only observing
    PRIMARY KEY (tenant_id, day)
) WITH (fillfactor = 70);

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

-- These types now belong with the functions that use them.
DROP TYPE IF EXISTS holdkeeper.call CASCADE;
DROP TYPE IF EXISTS holdkeeper.change CASCADE;

-- Version 1's functions that are gone, or have other arguments.
DROP FUNCTION IF EXISTS
    holdkeeper.apply, holdkeeper.apply_one, holdkeeper.apply_verdicts, holdkeeper.set_budget, holdkeeper.lock_budgets,
    holdkeeper.wait_for_budget, holdkeeper.lock_holds, holdkeeper.reach, holdkeeper.answer, holdkeeper.refusal,
    holdkeeper.over_budget, holdkeeper.unknown_tenant, holdkeeper.without_budget, holdkeeper.without_hold,
    holdkeeper.link_problem, holdkeeper.settings_problem, holdkeeper.period_has;
