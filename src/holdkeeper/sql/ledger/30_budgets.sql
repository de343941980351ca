-- Budgets: their periods, balances, links and settings.

CREATE OR REPLACE FUNCTION holdkeeper.local_day(budget holdkeeper.budget, at timestamptz) RETURNS date
LANGUAGE sql STABLE AS $$ SELECT (at AT TIME ZONE budget.timezone)::date $$;

CREATE OR REPLACE FUNCTION holdkeeper.available(budget holdkeeper.budget) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.cap - budget.spent - budget.held $$;

CREATE OR REPLACE FUNCTION holdkeeper.period_has(budget holdkeeper.budget, day date) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT day >= budget.first_day AND day < budget.end_day $$;

-- The budget with `spent` as of the period that `at` lies in. No job resets anything: the first call of a new
-- period sums that period's days.
CREATE OR REPLACE FUNCTION holdkeeper.in_period(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    today CONSTANT date := holdkeeper.local_day(budget, at);
BEGIN
    IF holdkeeper.period_has(budget, today) THEN
        RETURN;
    ELSIF budget.period = 'lifetime' THEN
        budget.first_day := '-infinity';
        budget.end_day := 'infinity';
    ELSE
        budget.first_day := date_trunc(budget.period, today::timestamp);
        budget.end_day := budget.first_day + ('1 ' || budget.period)::interval;
    END IF;
    budget.spent := (
        SELECT coalesce(sum(spent_usd), 0) FROM holdkeeper.daily_total day
        WHERE day.tenant_id = budget.tenant_id AND day.period >= budget.first_day AND day.period < budget.end_day);
END $$;

-- Where the clocks go back to midnight, PostgreSQL takes the later one; the end of the day before is the first.
CREATE OR REPLACE FUNCTION holdkeeper.day_start(budget holdkeeper.budget, day date) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN isfinite(day) THEN least(
        day::timestamp AT TIME ZONE budget.timezone,
        (day - interval '1 s') AT TIME ZONE budget.timezone + interval '1 s') END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.balance_json(budget holdkeeper.budget) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'tenant', budget.tenant_id,
        'cap', holdkeeper.amount_text(budget.cap),
        'spent', holdkeeper.amount_text(budget.spent),
        'held', holdkeeper.amount_text(budget.held),
        'available', holdkeeper.amount_text(holdkeeper.available(budget)),
        'period_start', holdkeeper.time_text(holdkeeper.day_start(budget, budget.first_day)),
        'resets_at', holdkeeper.time_text(holdkeeper.day_start(budget, budget.end_day)));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.over_budget(
    budget holdkeeper.budget, requested numeric, hold holdkeeper.hold, at timestamptz
) RETURNS holdkeeper.result LANGUAGE plpgsql STABLE AS $$
DECLARE
    balance CONSTANT jsonb := holdkeeper.balance_json(budget)
        || jsonb_build_object('requested', holdkeeper.amount_text(requested));
BEGIN
    RETURN holdkeeper.answer('over_budget', hold, at, format(
        'Budget %s has %s available (cap %s, spent %s, held %s), too little for %s%s.',
        balance -> 'tenant', balance ->> 'available', balance ->> 'cap', balance ->> 'spent', balance ->> 'held',
        balance ->> 'requested', '; it resets at ' || (balance ->> 'resets_at')), balance);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.unknown_tenant(tenant text) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.refusal('unknown_tenant', format(
        'There is no budget %s; create it with set_budget or `holdkeeper budget set`.', to_json(tenant)))
$$;

-- These budgets, and all that they count against, however indirectly.
CREATE OR REPLACE FUNCTION holdkeeper.reach(names text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    added text[] := names;
BEGIN
    LOOP
        added := ARRAY(SELECT DISTINCT name FROM holdkeeper.budget, unnest(also) name
                       WHERE tenant_id = ANY (added) AND name <> ALL (names));
        EXIT WHEN added = '{}';
        names := names || added;
    END LOOP;
    RETURN names;
END $$;

-- Why `tenant` cannot count against `also`, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.link_problem(tenant text, also text[], is_new boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    reached text[];
BEGIN
    IF NOT is_new THEN
        INSERT INTO holdkeeper.budget_links (changes) VALUES (1)
        ON CONFLICT (only_row) DO UPDATE SET changes = budget_links.changes + 1;
    END IF;
    reached := holdkeeper.reach(also);
    IF tenant = ANY (reached) THEN
        RETURN format('also would make a cycle: %s would count against itself.', to_json(tenant));
    ELSIF is_new THEN
        RETURN holdkeeper.count_problem(1 + cardinality(reached));
    END IF;
    -- The budgets beneath this one gain the same links, and must stay within the limit too.
    RETURN (
        WITH RECURSIVE above(budget, name) AS (
            SELECT tenant_id, tenant_id FROM holdkeeper.budget b WHERE b.also <> '{}' OR tenant_id = tenant
            UNION
            SELECT above.budget, unnest(CASE WHEN tenant_id = tenant THEN link_problem.also ELSE b.also END)
            FROM above JOIN holdkeeper.budget b ON b.tenant_id = above.name)
        SELECT holdkeeper.count_problem(max(size)) FROM (SELECT count(*) AS size FROM above GROUP BY budget) sizes);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.settings_problem(old holdkeeper.budget, new holdkeeper.budget, settings jsonb)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN old.defined AND new.prepaid <> old.prepaid THEN 'prepaid cannot be changed once a budget exists.'
        WHEN new.prepaid AND settings ? 'cap' THEN 'cap cannot be set on a prepaid budget; grant it credit instead.'
        WHEN new.prepaid AND new.period <> 'lifetime' THEN 'period must be lifetime for a prepaid budget.'
        WHEN NOT old.defined AND NOT new.prepaid AND NOT settings ? 'cap'
            THEN 'A new budget needs a cap (none for unlimited) or prepaid.'
        WHEN (new.period IN ('day', 'week', 'month', 'lifetime')) IS NOT TRUE
            THEN 'period must be day, week, month or lifetime.'
        ELSE coalesce(holdkeeper.amount_problem('cap', coalesce((settings ->> 'cap')::numeric, 0)),
                      holdkeeper.timezone_problem(new.timezone), holdkeeper.also_problem(new.also))
    END
$$;

-- Creates a budget, or changes the fields that `settings` has. `token` makes a retry harmless, even after a later
-- change. With `patience_ms`, a longer wait for a lock is an error.
CREATE OR REPLACE FUNCTION holdkeeper.set_budget(
    tenant text, settings jsonb, token text, actor text, patience_ms integer, not_after double precision DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE plpgsql AS $$
DECLARE
    usual_timeout CONSTANT text := current_setting('lock_timeout');
    problem text := holdkeeper.name_problem('tenant', tenant);
    old holdkeeper.budget;
    new holdkeeper.budget;
    missing text;
    refused holdkeeper.result;
    at timestamptz;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', problem);
    END IF;
    PERFORM holdkeeper.commit_durably(), set_config('lock_timeout', coalesce(patience_ms::text, usual_timeout), true);
    INSERT INTO holdkeeper.budget (tenant_id) VALUES (tenant) ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT old FROM holdkeeper.budget WHERE tenant_id = tenant FOR NO KEY UPDATE;
    new := old;
    IF holdkeeper.is_late(not_after) THEN
        RAISE query_canceled USING MESSAGE = 'the call came after its deadline';
    END IF;

    IF NOT EXISTS (SELECT FROM holdkeeper.receipt WHERE (reference, tenant_id, op) = (token, tenant, 'set_budget')) THEN
        IF NOT old.defined AND (settings ->> 'prepaid')::boolean THEN
            new.cap := 0;
            new.period := 'lifetime';
        END IF;
        new := jsonb_populate_record(new, (
            SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(settings)
            WHERE key IN ('cap', 'period', 'timezone', 'prepaid', 'also')));
        new.defined := true;
        new.cap := holdkeeper.rounded(new.cap);
        new.also := ARRAY(SELECT DISTINCT name COLLATE "C" FROM unnest(new.also) name ORDER BY 1);
        problem := coalesce(
            holdkeeper.settings_problem(old, new, settings),
            CASE WHEN NOT new.also <@ old.also THEN holdkeeper.link_problem(tenant, new.also, NOT old.defined) END);
        SELECT name INTO missing FROM unnest(new.also) name
        WHERE NOT EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name AND defined);
        IF problem IS NOT NULL OR missing IS NOT NULL THEN
            refused := CASE WHEN problem IS NULL THEN holdkeeper.unknown_tenant(missing)
                            ELSE holdkeeper.refusal('invalid_input', problem) END;
            RAISE SQLSTATE 'HK002';  -- to take back the new row and the locks
        END IF;
        INSERT INTO holdkeeper.receipt (op, tenant_id, reference, at)
        VALUES ('set_budget', tenant, token, holdkeeper.clock());
    END IF;

    at := holdkeeper.clock();
    IF new IS DISTINCT FROM old THEN
        new.end_day := '-infinity';  -- the period may be another now
        UPDATE holdkeeper.budget SET
            defined = true, prepaid = new.prepaid, cap = new.cap, period = new.period, timezone = new.timezone,
            also = new.also, end_day = new.end_day
        WHERE tenant_id = tenant;
        INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, tenant_id, budget)
        VALUES (at, 'budget_set', coalesce(actor, 'application'), session_user, tenant, json_build_object(
            'also', new.also, 'cap_usd', holdkeeper.amount_text(new.cap), 'period', new.period,
            'prepaid', new.prepaid, 'timezone', new.timezone));
    END IF;
    PERFORM set_config('lock_timeout', usual_timeout, true);
    RETURN holdkeeper.answer('ok', NULL, at, NULL, holdkeeper.balance_json(holdkeeper.in_period(new, at)));
EXCEPTION WHEN SQLSTATE 'HK002' THEN
    RETURN refused;
END $$;

-- For reading: every budget in its current period.
CREATE OR REPLACE VIEW holdkeeper.budgets AS
SELECT stored.tenant_id AS tenant, trim_scale(budget.cap) AS cap, trim_scale(budget.spent) AS spent,
       trim_scale(budget.held) AS held, trim_scale(holdkeeper.available(budget)) AS available,
       holdkeeper.day_start(budget, budget.first_day) AS period_start,
       holdkeeper.day_start(budget, budget.end_day) AS resets_at,
       stored.period, stored.timezone, stored.prepaid, stored.also
FROM holdkeeper.budget stored, holdkeeper.in_period(stored, (SELECT holdkeeper.clock())) budget
WHERE stored.defined;

CREATE OR REPLACE VIEW holdkeeper.daily_spend AS
SELECT tenant_id AS tenant, period AS day, trim_scale(spent_usd) AS spent FROM holdkeeper.daily_total;
