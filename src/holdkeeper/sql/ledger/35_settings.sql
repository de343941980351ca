-- Creating budgets, and changing their settings and links.

-- The `also` of each budget that counts against this one, however indirectly. Only a bitmap scan can use the index.
-- OFFSET 0 makes it one look-up for each name: a join that was planned while the table was small reads all of it.
CREATE OR REPLACE FUNCTION holdkeeper.links_beneath(tenant text) RETURNS SETOF text[]
LANGUAGE sql STABLE SET enable_bitmapscan = on SET enable_indexscan = off AS $$
    WITH RECURSIVE beneath(name, also) AS (
        SELECT tenant COLLATE "default", NULL::text[]
        UNION
        SELECT member.tenant_id COLLATE "default", member.also
        FROM beneath, LATERAL (SELECT tenant_id, also FROM holdkeeper.budget
                               WHERE also @> ARRAY[beneath.name] AND also <> '{}' OFFSET 0) member)
    SELECT DISTINCT also FROM beneath WHERE also IS NOT NULL
$$;

-- Links change one transaction at a time, or two could each add half of a cycle. The write makes an old snapshot fail.
CREATE OR REPLACE FUNCTION holdkeeper.lock_links() RETURNS void
LANGUAGE sql AS $$
    INSERT INTO holdkeeper.budget_links (changes) VALUES (1)
    ON CONFLICT (only_row) DO UPDATE SET changes = budget_links.changes + 1
$$;

-- Why `tenant` cannot count against `also`, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.link_problem(tenant text, also text[], is_new boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    reached text[];
BEGIN
    IF NOT is_new THEN
        PERFORM holdkeeper.lock_links();
    END IF;
    reached := holdkeeper.reach(also);
    IF tenant = ANY (reached) THEN
        RETURN format('also would make a cycle: %s would count against itself.', to_json(tenant));
    ELSIF is_new THEN
        RETURN holdkeeper.count_problem(1 + cardinality(reached));
    END IF;
    -- The budgets beneath this one gain the same links, and must stay within the limit too. Links that it is losing
    -- are not followed.
    RETURN (
        SELECT holdkeeper.count_problem(1 + max(cardinality(holdkeeper.reach(ARRAY(
            SELECT DISTINCT unnest(links || reached)), tenant))))
        FROM (SELECT '{}'::text[] UNION SELECT * FROM holdkeeper.links_beneath(tenant)) beneath(links));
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

-- The budget as it is with the fields that `settings` has.
CREATE OR REPLACE FUNCTION holdkeeper.with_settings(INOUT budget holdkeeper.budget, settings jsonb)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT budget.defined AND (settings ->> 'prepaid')::boolean THEN
        budget.cap := 0;
        budget.period := 'lifetime';
    END IF;
    budget := jsonb_populate_record(budget, (
        SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(settings)
        WHERE key IN ('cap', 'period', 'timezone', 'prepaid', 'also')));
    budget.defined := true;
    budget.cap := holdkeeper.rounded(budget.cap);
    budget.also := ARRAY(SELECT DISTINCT name COLLATE "C" FROM unnest(budget.also) name ORDER BY 1);
END $$;

-- The refusal of a change from `old` to `new`, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.settings_refusal(old holdkeeper.budget, new holdkeeper.budget, settings jsonb)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    problem CONSTANT text := coalesce(
        holdkeeper.settings_problem(old, new, settings),
        CASE WHEN NOT new.also <@ old.also THEN holdkeeper.link_problem(new.tenant_id, new.also, NOT old.defined) END);
    missing text;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', problem);
    END IF;
    SELECT name INTO missing FROM unnest(new.also) name
    WHERE (SELECT defined FROM holdkeeper.budget WHERE tenant_id = name) IS NOT TRUE;
    RETURN CASE WHEN missing IS NOT NULL THEN holdkeeper.unknown_tenant(missing) END;
END $$;

-- Stores and records new settings. The period may be another now, so its spend is summed afresh at the next use.
CREATE OR REPLACE FUNCTION holdkeeper.save_settings(new holdkeeper.budget, actor text, at timestamptz)
RETURNS holdkeeper.budget LANGUAGE sql AS $$
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, tenant_id, budget)
    VALUES (at, 'budget_set', coalesce(actor, 'application'), session_user, new.tenant_id, json_build_object(
        'also', new.also, 'cap_usd', holdkeeper.amount_text(new.cap), 'period', new.period,  -- sorted, for the hash
        'prepaid', new.prepaid, 'timezone', new.timezone));
    UPDATE holdkeeper.budget SET
        defined = true, prepaid = new.prepaid, cap = new.cap, period = new.period, timezone = new.timezone,
        also = new.also, end_day = '-infinity'
    WHERE tenant_id = new.tenant_id
    RETURNING budget;
$$;

-- Creates a budget, or changes the fields that `settings` has. `token` makes a retry harmless, even after a later
-- change. It waits `lock_wait_ms` for the budget, and hardly at all for anything else.
CREATE OR REPLACE FUNCTION holdkeeper.set_budget(
    tenant text, settings jsonb, token text, actor text, lock_wait_ms integer, not_after double precision,
    client_version integer DEFAULT 1
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    ignored boolean := holdkeeper.admit(client_version);
    usual_timeout CONSTANT text := current_setting('lock_timeout');
    old holdkeeper.budget;
    new holdkeeper.budget;
    refused json;
    at timestamptz;
BEGIN
    IF holdkeeper.name_problem('tenant', tenant) IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', holdkeeper.name_problem('tenant', tenant));
    END IF;
    IF NOT holdkeeper.wait_for_budget(tenant, lock_wait_ms) THEN
        RETURN holdkeeper.refusal('busy', tenant);
    END IF;
    PERFORM set_config('lock_timeout', '5ms', true);
    INSERT INTO holdkeeper.budget (tenant_id) VALUES (tenant) ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT old FROM holdkeeper.budget WHERE tenant_id = tenant FOR NO KEY UPDATE;
    IF holdkeeper.is_late(not_after) THEN
        RAISE lock_not_available;
    END IF;

    INSERT INTO holdkeeper.receipt (op, tenant_id, reference, at)
    VALUES ('set_budget', tenant, token, holdkeeper.clock()) ON CONFLICT DO NOTHING;
    new := old;
    IF FOUND THEN
        new := holdkeeper.with_settings(old, settings);
        refused := holdkeeper.settings_refusal(old, new, settings);
        IF refused IS NOT NULL THEN
            RAISE SQLSTATE 'HK003';  -- to take back the new rows and the locks
        END IF;
    END IF;

    at := holdkeeper.clock();
    IF new IS DISTINCT FROM old THEN
        new := holdkeeper.save_settings(new, actor, at);
    END IF;
    PERFORM set_config('lock_timeout', usual_timeout, true);
    RETURN holdkeeper.answer('ok', NULL, at, NULL, holdkeeper.balance_json(holdkeeper.in_period(new, at)));
EXCEPTION
    WHEN SQLSTATE 'HK003' THEN RETURN refused;
    WHEN lock_not_available THEN  -- the variables show how far it got
        RETURN json_build_object(
            'status', 'busy', 'message', NULL, 'new_budget', CASE WHEN old.tenant_id IS NULL THEN tenant END,
            'links', old.defined AND NOT new.also <@ old.also);
END $$;
