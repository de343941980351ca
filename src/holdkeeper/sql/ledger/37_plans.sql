-- Changing settings. Every such call is a plan: settings for some budgets and defaults, with null to delete one. It is
-- worked out and checked with no budget locked, and then stored in a few statements, so even a large one holds up
-- no call.

-- Ends the plan with this answer, and takes back its writes and locks. NULL does nothing.
CREATE OR REPLACE FUNCTION holdkeeper.give_up(answer json) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF answer IS NOT NULL THEN
        RAISE SQLSTATE 'HK004' USING DETAIL = answer::text;
    END IF;
END $$;

-- What a sync has chosen to prune may have been blocked since. The sync is then sent again, and keeps it.
CREATE OR REPLACE FUNCTION holdkeeper.spare_if_blocked(settings jsonb) RETURNS void
LANGUAGE sql AS $$ SELECT holdkeeper.give_up(holdkeeper.refusal('busy', NULL)) WHERE settings ->> 'mode' = 'blocked' $$;

-- A limits file can give a mode that leaves a block in place. `current` are the settings without the file.
CREATE OR REPLACE FUNCTION holdkeeper.with_mode_chosen(given jsonb, current jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN NOT given ? 'mode_unless_blocked' THEN given
                WHEN current ->> 'mode' = 'blocked' THEN given - 'mode_unless_blocked'
                ELSE given - 'mode_unless_blocked' || jsonb_build_object('mode', given -> 'mode_unless_blocked') END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.difference(kind text, name text, before jsonb, after jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('kind', kind, 'name', name, 'before', before, 'after', after) $$;

-- Stores one default, which its followers notice by themselves. Returns the difference, or NULL if there is none.
CREATE OR REPLACE FUNCTION holdkeeper.change_default(
    name text, given jsonb, actor text, is_sync boolean, prefixes text[]
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    subject CONSTANT text := 'Default ' || to_json(left(name, 255));
    old CONSTANT jsonb := (SELECT settings FROM holdkeeper.budget_default WHERE prefix = name);
    inherited CONSTANT jsonb := (holdkeeper.default_for(left(name, 255))).settings;  -- its own, or a shorter one's
    new jsonb;
BEGIN
    IF given <> 'null' THEN
        given := holdkeeper.with_mode_chosen(given, old);
        PERFORM holdkeeper.give_up(holdkeeper.invalid(subject, coalesce(
            CASE WHEN length(name) > 255 THEN 'a prefix must be at most 255 characters.' END,
            holdkeeper.settings_problem(given, coalesce(old, '{}'), old IS NULL, true))));
        IF old IS NULL OR given ? 'also' THEN
            given := holdkeeper.with_outside_links(given, inherited, prefixes);
        END IF;
        new := holdkeeper.with_fields(coalesce(old, '{}'), given, coalesce(old, '{}'));
        PERFORM holdkeeper.give_up(holdkeeper.invalid(subject, holdkeeper.needs_cap(NOT new ?| '{caps, prepaid}')));
    END IF;
    IF new IS NOT DISTINCT FROM old THEN
        RETURN NULL;
    END IF;
    -- Deleting drops every link, whatever a shorter default has: a follower with caps of its own takes no other.
    PERFORM holdkeeper.give_up(holdkeeper.outside_links_refusal(subject, inherited, new, prefixes))
    WHERE prefixes IS NOT NULL;
    IF new IS NULL THEN
        PERFORM holdkeeper.spare_if_blocked(old) WHERE is_sync;
        DELETE FROM holdkeeper.budget_default WHERE prefix = name;
    ELSE
        INSERT INTO holdkeeper.budget_default (prefix, settings, version, is_synced)
        VALUES (name, new, gen_random_uuid(), is_sync)
        ON CONFLICT (prefix) DO UPDATE SET settings = excluded.settings, version = excluded.version;
        -- An old snapshot cannot see a new default. Writing the shorter ones makes its calls fail, not use one of them.
        UPDATE holdkeeper.budget_default SET version = version WHERE old IS NULL AND starts_with(name, prefix);
    END IF;
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, prefix, budget)
    VALUES (holdkeeper.clock(), CASE WHEN new IS NULL THEN 'default_deleted' ELSE 'default_set' END,
            coalesce(actor, 'application'), session_user, name,
            CASE WHEN new IS NOT NULL THEN holdkeeper.default_record(new) END);
    RETURN holdkeeper.difference('default', name, old, new);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.needs_cap(has_none boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN has_none THEN 'it needs a cap, which can be unlimited, unless it is prepaid.' END
$$;

-- Its row stays, for its open holds and its history.
CREATE OR REPLACE FUNCTION holdkeeper.deleted(INOUT budget holdkeeper.budget)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    budget := holdkeeper.with_settings(budget, '{}');
    budget.own := '{}';
    budget.follows := NULL;
    budget.default_version := NULL;
    budget.is_synced := false;
END $$;

DROP TYPE IF EXISTS holdkeeper.planned_budget CASCADE;
CREATE TYPE holdkeeper.planned_budget AS (
    old      holdkeeper.budget,
    new      holdkeeper.budget,
    followed text  -- the default that its row named; `old` has another if that one is deleted
);

-- One budget before and after. `new` is NULL if there is no difference.
CREATE OR REPLACE FUNCTION holdkeeper.plan_budget(name text, given jsonb, is_sync boolean, prefixes text[])
RETURNS holdkeeper.planned_budget LANGUAGE plpgsql AS $$
DECLARE
    subject CONSTANT text := 'Budget ' || to_json(left(name, 255));
    old holdkeeper.budget := holdkeeper.stored_budget(name);
    followed CONSTANT text := old.follows;
    new holdkeeper.budget;
    inherited jsonb;  -- its settings, or those that it would take at its first use
    was_to_have_caps boolean;  -- so a prepaid default must not decide
BEGIN
    IF NOT holdkeeper.has_current_settings(old) THEN
        old := holdkeeper.resolved(old);
    END IF;
    IF given = 'null' THEN
        PERFORM holdkeeper.spare_if_blocked(old.own) WHERE is_sync;
        PERFORM holdkeeper.give_up(holdkeeper.outside_links_refusal(
            subject, old.settings || old.own, (holdkeeper.resolved(holdkeeper.deleted(old))).settings, prefixes))
        WHERE prefixes IS NOT NULL AND (old.defined OR old.own ? 'also');
        RETURN ROW(old, CASE WHEN old.defined OR old.own <> '{}' THEN holdkeeper.deleted(old) END, followed);
    END IF;
    PERFORM holdkeeper.give_up(holdkeeper.invalid(subject, holdkeeper.name_problem('tenant', name)));
    new := CASE WHEN old.defined THEN old ELSE holdkeeper.resolved(old) END;
    inherited := new.settings || old.own;
    given := holdkeeper.with_mode_chosen(given, inherited);
    PERFORM holdkeeper.give_up(holdkeeper.invalid(
        subject, holdkeeper.settings_problem(given, new.settings, NOT old.defined, false)));
    IF prefixes IS NOT NULL AND given ? 'also' THEN
        given := holdkeeper.with_outside_links(given, inherited, prefixes);
    END IF;
    was_to_have_caps := given -> 'prepaid' = 'false' OR (old.defined AND NOT old.prepaid);
    new.own := holdkeeper.with_fields(old.own, given, new.settings);
    new.defined := old.defined;
    new := holdkeeper.resolved(new);
    PERFORM holdkeeper.give_up(holdkeeper.invalid(
        subject, holdkeeper.needs_cap(NOT new.defined OR (new.prepaid AND was_to_have_caps))));
    PERFORM holdkeeper.give_up(holdkeeper.outside_links_refusal(subject, inherited, new.settings, prefixes))
    WHERE prefixes IS NOT NULL;
    new.is_synced := old.is_synced OR (is_sync AND (NOT old.defined OR old.own = '{}'));
    RETURN ROW(old, CASE WHEN new.own <> old.own OR NOT old.defined THEN new END, followed);
END $$;

-- The refusal of links that would be missing, circular or too many, or of the deletion of what a link needs. Or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.planned_links_refusal(plan holdkeeper.planned_budget[], changed_defaults jsonb[])
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    planned CONSTANT jsonb := (
        SELECT coalesce(
            jsonb_object_agg((new).tenant_id, CASE WHEN (new).defined THEN (new).settings -> 'also' END), '{}')
        FROM unnest(plan));
    step holdkeeper.planned_budget;
    subject text;
    refusal json;
BEGIN
    FOREACH step IN ARRAY plan LOOP
        subject := 'Budget ' || to_json((step.new).tenant_id);
        IF NOT (step.new).defined THEN
            SELECT holdkeeper.refusal('conflict', format(
                '%s cannot be deleted while %s counts against it.', subject, member))
            INTO refusal FROM holdkeeper.some_member((step.new).tenant_id, planned) member WHERE member IS NOT NULL;
        ELSIF holdkeeper.gains_links(step) THEN
            refusal := holdkeeper.links_refusal(subject, (step.new).also, planned);
        END IF;
        IF refusal IS NOT NULL THEN
            RETURN refusal;
        END IF;
    END LOOP;
    RETURN coalesce(
        (SELECT problem FROM unnest(changed_defaults) change,
                             holdkeeper.needed_default_refusal(change ->> 'name', planned) problem
         WHERE change -> 'after' = 'null' AND problem IS NOT NULL LIMIT 1),
        -- A new or deleted default can change where another's links lead, so all are checked.
        (SELECT problem FROM holdkeeper.budget_default, holdkeeper.links_refusal(
             'Default ' || to_json(prefix), ARRAY(SELECT jsonb_array_elements_text(settings -> 'also')), planned) problem
         WHERE changed_defaults <> '{}' AND settings ? 'also' AND problem IS NOT NULL LIMIT 1),
        holdkeeper.members_refusal(
            ARRAY(SELECT (new).tenant_id FROM unnest(plan) each_step WHERE holdkeeper.gains_links(each_step)),
            -- The followers of a deleted default may take the links of a shorter one.
            ARRAY(SELECT change ->> 'name' FROM unnest(changed_defaults) change
                  WHERE change -> 'after' = 'null'
                     OR NOT change #> '{after, also}' <@ coalesce(change #> '{before, also}', '[]')),
            planned));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.gains_links(step holdkeeper.planned_budget) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT NOT (step.new).also <@ coalesce((step.old).also, '{}') $$;

-- Stores and records the settings of budgets that are locked. Their caps are summed afresh when they are next read.
CREATE OR REPLACE FUNCTION holdkeeper.save_settings(budgets holdkeeper.budget[], actor text, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM holdkeeper.close_credit_before(budgets, at);
    PERFORM holdkeeper.record_settings(budgets, actor, at);
    INSERT INTO holdkeeper.budget AS stored (
        tenant_id, own, follows, default_version, settings, is_synced, defined, prepaid, timezone, also, mode)
    SELECT tenant_id, own, follows, default_version, settings, is_synced, defined, prepaid, timezone, also, mode
    FROM unnest(budgets)
    ON CONFLICT (tenant_id) DO UPDATE SET
        own = excluded.own, follows = excluded.follows, default_version = excluded.default_version,
        settings = excluded.settings, is_synced = excluded.is_synced, defined = excluded.defined,
        prepaid = excluded.prepaid, also = excluded.also, mode = excluded.mode,
        -- A deleted budget's late costs are dated in the last zone that its audit records name.
        timezone = CASE WHEN excluded.defined THEN excluded.timezone ELSE stored.timezone END,
        earlier_mode = CASE WHEN stored.own ->> 'mode' = 'blocked' THEN stored.earlier_mode
                            ELSE stored.own ->> 'mode' END,
        current_until = '-infinity', used_at = at;
END $$;

-- True if the budget or its default has changed since the step was planned. A first use that gave it the default that
-- the step gives it too is no change, or traffic could keep a large sync from ever being stored.
CREATE OR REPLACE FUNCTION holdkeeper.is_outdated(step holdkeeper.planned_budget, stored holdkeeper.budget)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT stored.own <> (step.old).own OR NOT holdkeeper.has_current_settings(step.new)
        OR (stored.follows IS DISTINCT FROM step.followed AND stored.follows IS DISTINCT FROM (step.new).follows)
$$;

-- Locks the plan's budgets, sees that they and their defaults are as it found them, and stores it.
CREATE OR REPLACE FUNCTION holdkeeper.save_plan(plan holdkeeper.planned_budget[], actor text, lock_wait_ms integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names CONSTANT text[] := ARRAY(SELECT (new).tenant_id FROM unnest(plan));
    locked holdkeeper.budget[];
    at timestamptz;
BEGIN
    INSERT INTO holdkeeper.budget (tenant_id)
    SELECT name FROM unnest(names) name WHERE (SELECT true FROM holdkeeper.budget WHERE tenant_id = name) IS NULL
    ON CONFLICT DO NOTHING;
    locked := holdkeeper.lock_budgets(names, lock_wait_ms);
    IF cardinality(locked) < cardinality(names) THEN
        PERFORM holdkeeper.give_up(holdkeeper.refusal('busy', name))
        FROM (SELECT unnest(names) EXCEPT SELECT tenant_id COLLATE "default" FROM unnest(locked)) missing(name);
    END IF;
    at := holdkeeper.clock();
    PERFORM holdkeeper.give_up(CASE WHEN holdkeeper.is_outdated(step, stored) THEN holdkeeper.refusal('busy', NULL)
                                    ELSE holdkeeper.credit_refusal(stored, new, at) END)
    FROM unnest(plan) step,
         LATERAL (SELECT budget FROM holdkeeper.budget WHERE tenant_id = (new).tenant_id OFFSET 0) now(stored)
    WHERE holdkeeper.is_outdated(step, stored) OR (stored).prepaid OR (old).prepaid;
    PERFORM holdkeeper.save_settings(ARRAY(SELECT new FROM unnest(plan)), actor, at);
    -- New settings can make an event due. Looking at many budgets would keep them locked too long, so in a large plan
    -- each gets its event at its next use.
    IF cardinality(names) <= 200 THEN
        PERFORM holdkeeper.store_up_to_date(budget, budget, at, false)
        FROM holdkeeper.budget WHERE tenant_id = ANY (names);
    END IF;
END $$;

-- Returns the plan's differences. `call` has the plan as `budgets` and `defaults`, and a key's `prefixes`.
CREATE OR REPLACE FUNCTION holdkeeper.apply_plan(call jsonb, lock_wait_ms integer) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    is_sync CONSTANT boolean := call ->> 'op' = 'sync';
    prefixes CONSTANT text[] := nullif(ARRAY(SELECT jsonb_array_elements_text(call -> 'prefixes')), '{}');
    changed_defaults jsonb[] := '{}';
    plan holdkeeper.planned_budget[];
    differences jsonb;
BEGIN
    IF is_sync OR call ? 'defaults' THEN
        PERFORM holdkeeper.lock_links();
        changed_defaults := array_remove(ARRAY(
            SELECT holdkeeper.change_default(key, value, call ->> 'actor', is_sync, prefixes)
            FROM jsonb_each(call -> 'defaults')), NULL);
    END IF;
    plan := ARRAY(SELECT step FROM jsonb_each(call -> 'budgets'),
                                   holdkeeper.plan_budget(key, value, is_sync, prefixes) step
                  WHERE (step.new).tenant_id IS NOT NULL);
    PERFORM holdkeeper.lock_links_for(step) FROM unnest(plan) step WHERE NOT is_sync;
    PERFORM holdkeeper.give_up(holdkeeper.without_outside_names(
        holdkeeper.planned_links_refusal(plan, changed_defaults), prefixes));
    differences := to_jsonb(changed_defaults || ARRAY(
        SELECT holdkeeper.difference('budget', (new).tenant_id, CASE WHEN (old).defined THEN (old).own END,
                                     CASE WHEN (new).defined THEN (new).own END)
        FROM unnest(plan) ORDER BY (new).tenant_id));
    IF (call -> 'dry_run')::boolean THEN
        PERFORM holdkeeper.give_up(holdkeeper.credit_refusal(old, new, holdkeeper.clock()))
        FROM unnest(plan) WHERE (old).prepaid;
        RETURN differences;
    END IF;
    -- An old snapshot may show no difference where there is one. Locking a row that has changed since then fails.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM holdkeeper.lock_free_budgets(ARRAY(SELECT jsonb_object_keys(call -> 'budgets')));
    END IF;
    IF plan <> '{}' THEN
        PERFORM holdkeeper.save_plan(plan, call ->> 'actor', CASE WHEN is_sync THEN 150 ELSE lock_wait_ms END);
    END IF;
    RETURN differences;
END $$;

-- Takes the lock on links that this step needs: none if it adds no link, and otherwise usually the exclusive one.
-- A new budget that nothing counts against cannot close a cycle. It takes a shared lock, which keeps others from
-- changing or deleting what it links to, while many such budgets are made at once.
CREATE OR REPLACE FUNCTION holdkeeper.lock_links_for(step holdkeeper.planned_budget) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF (step.new).defined AND NOT holdkeeper.gains_links(step) THEN
        RETURN;
    ELSIF (step.new).defined AND NOT (step.old).defined
          AND holdkeeper.some_member((step.new).tenant_id, '{}') IS NULL THEN
        PERFORM FROM holdkeeper.budget_links FOR SHARE;
        IF FOUND AND ((step.new).follows IS NULL OR NOT (step.new).own ? 'also') THEN
            RETURN;
        END IF;
    END IF;
    PERFORM holdkeeper.lock_links();
END $$;
