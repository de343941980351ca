-- Which settings a budget has: its own, and for the rest those of the default that it follows.
--
-- A change of a default writes no follower, so it costs the same for ten as for a million. Reads work out what is in
-- force, and the next call that locks a follower stores that.

CREATE OR REPLACE FUNCTION holdkeeper.default_for(tenant text) RETURNS holdkeeper.budget_default
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT longest FROM holdkeeper.budget_default longest
            WHERE prefix = ANY (ARRAY(SELECT left(tenant, size) FROM generate_series(0, length(tenant)) size))
            ORDER BY prefix DESC LIMIT 1);
END $$;

-- NULL once it is deleted.
CREATE OR REPLACE FUNCTION holdkeeper.version_of_default(followed text) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT version FROM holdkeeper.budget_default WHERE prefix = followed);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.has_current_settings(budget holdkeeper.budget) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT budget.follows IS NULL
        OR budget.default_version IS NOT DISTINCT FROM holdkeeper.version_of_default(budget.follows)
$$;

-- False if as_of() would change it.
CREATE OR REPLACE FUNCTION holdkeeper.is_current(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.has_current_totals(budget, at) AND holdkeeper.has_current_settings(budget)
$$;

-- Its row, or what the row of a name that was never used would be.
CREATE OR REPLACE FUNCTION holdkeeper.stored_budget(tenant text, OUT budget holdkeeper.budget)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT * INTO budget FROM holdkeeper.budget stored WHERE tenant_id = tenant;
    IF NOT FOUND THEN
        SELECT tenant, false, false, 0, '{}', '{}', 'UTC', false, false
        INTO budget.tenant_id, budget.defined, budget.prepaid, budget.held, budget.own, budget.settings,
             budget.timezone, budget.is_synced, budget.has_kept_credit;
    END IF;
END $$;

-- The budget with its columns filled from these complete settings. With none it is unknown, and only totals its holds.
CREATE OR REPLACE FUNCTION holdkeeper.with_settings(INOUT budget holdkeeper.budget, settings jsonb)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    budget.settings := settings;
    budget.defined := settings <> '{}';
    budget.prepaid := coalesce((settings -> 'prepaid')::boolean, false);
    budget.timezone := coalesce(settings ->> 'timezone', budget.timezone);
    budget.also := ARRAY(SELECT jsonb_array_elements_text(settings -> 'also'));
    budget.mode := coalesce(settings ->> 'mode', 'enforce');
    budget.current_until := '-infinity';
END $$;

-- The complete settings, from the fields that are `named` and the built-in values. It leaves out the label,
-- delete_after and warnings that are switched off. Empty if there are no caps and it is not prepaid.
CREATE OR REPLACE FUNCTION holdkeeper.in_force(named jsonb, is_prepaid boolean) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN is_prepaid OR named ? 'caps' THEN
        ('{"timezone": "UTC", "also": [], "mode": "enforce"}' || named) - '{label, delete_after}'::text[]
        - CASE WHEN named -> 'warn_at' = '[]' THEN 'warn_at' ELSE '' END
        - CASE WHEN named -> 'warn_below' = 'null' OR NOT is_prepaid THEN 'warn_below' ELSE '' END
        || CASE WHEN is_prepaid THEN '{"prepaid": true, "caps": {"lifetime": "0"}}'::jsonb ELSE '{"prepaid": false}' END
    ELSE '{}' END
$$;

-- The budget with the settings that its `own` and its default give it now. It keeps its default for as long as that
-- exists. It looks for another only when it is new, or has neither caps nor credit of its own.
CREATE OR REPLACE FUNCTION holdkeeper.resolved(INOUT budget holdkeeper.budget)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    followed holdkeeper.budget_default;
    -- Credit outlives the default that made a budget prepaid.
    is_prepaid boolean := CASE
        WHEN budget.own ? 'prepaid' THEN (budget.own -> 'prepaid')::boolean
        WHEN budget.own ? 'caps' THEN false
        WHEN budget.prepaid AND holdkeeper.has_had_credit(budget.tenant_id) THEN true END;
BEGIN
    SELECT * INTO followed FROM holdkeeper.budget_default WHERE prefix = budget.follows;
    IF NOT FOUND AND (budget.defined AND (is_prepaid OR budget.own ? 'caps')) IS NOT TRUE THEN
        followed := holdkeeper.default_for(budget.tenant_id);
    END IF;
    budget.follows := coalesce(followed.prefix, budget.follows);
    budget.default_version := followed.version;
    budget := holdkeeper.with_settings(budget, holdkeeper.in_force(
        coalesce(followed.settings, '{}') || budget.own,
        coalesce(is_prepaid, (followed.settings -> 'prepaid')::boolean, false)));
END $$;

-- A name with no budget takes a default only when it `is_used`.
CREATE OR REPLACE FUNCTION holdkeeper.needs_resolving(budget holdkeeper.budget, is_used boolean) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT (is_used AND NOT budget.defined) OR NOT holdkeeper.has_current_settings(budget) $$;

-- The budget as it is at `at`.
CREATE OR REPLACE FUNCTION holdkeeper.as_of(INOUT budget holdkeeper.budget, at timestamptz, is_used boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF holdkeeper.needs_resolving(budget, is_used) THEN
        budget := holdkeeper.resolved(budget);
    END IF;
    budget := holdkeeper.in_period(budget, at);
END $$;

-- Stores as_of() for a budget that is locked, with the records and the events that are due.
CREATE OR REPLACE FUNCTION holdkeeper.bring_up_to_date(old holdkeeper.budget, at timestamptz, is_used boolean)
RETURNS holdkeeper.budget LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.store_up_to_date(
        old, CASE WHEN holdkeeper.needs_resolving(old, is_used) THEN holdkeeper.resolved(old) ELSE old END,
        at, is_used);
END $$;

-- The same, under the settings that `new` has.
CREATE OR REPLACE FUNCTION holdkeeper.store_up_to_date(
    old holdkeeper.budget, INOUT new holdkeeper.budget, at timestamptz, is_used boolean
) LANGUAGE plpgsql AS $$
BEGIN
    IF NOT holdkeeper.has_current_totals(new, at) THEN
        new := CASE WHEN new.prepaid THEN holdkeeper.caught_up(new, at) ELSE holdkeeper.with_spend_summed(new, at) END;
    END IF;
    IF (new.settings, new.follows) IS DISTINCT FROM (old.settings, old.follows) THEN
        PERFORM holdkeeper.record_settings(ARRAY[new], 'default', at);
    END IF;
    IF new.spent >= new.warn_from THEN
        new := holdkeeper.warned(new, at);
    END IF;
    UPDATE holdkeeper.budget SET
        follows = new.follows, default_version = new.default_version, settings = new.settings, defined = new.defined,
        prepaid = new.prepaid, timezone = new.timezone, also = new.also, mode = new.mode, period = new.period,
        cap = new.cap, spent = new.spent, first_day = new.first_day, end_day = new.end_day, other_caps = new.other_caps,
        warn_from = new.warn_from, current_from = new.current_from, current_until = new.current_until,
        used_at = CASE WHEN is_used THEN at ELSE used_at END
    WHERE tenant_id = new.tenant_id;
END $$;

-- Gives a row to each of these names that has none and matches a default. bring_up_to_date() does the rest.
CREATE OR REPLACE FUNCTION holdkeeper.add_followers(names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.budget (tenant_id)
    SELECT name FROM unnest(names) name
    WHERE CASE WHEN (SELECT true FROM holdkeeper.budget WHERE tenant_id = name) THEN false
               ELSE (holdkeeper.default_for(name)).prefix IS NOT NULL END
    ON CONFLICT DO NOTHING;
END $$;

-- A snapshot that is older than a default's last change must not reserve under it. Above READ COMMITTED, locking a row
-- that has changed fails. Only that failure is wanted, so the exception gives the locks back at once.
CREATE OR REPLACE FUNCTION holdkeeper.fail_if_defaults_changed() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM holdkeeper.budget_default FOR SHARE SKIP LOCKED;
    RAISE SQLSTATE 'HK003';
EXCEPTION WHEN SQLSTATE 'HK003' THEN NULL;
END $$;
