-- Posting: the one way in which a change reaches budgets, whether from a call, an expiry or a hold inserted by hand.
-- posted() says what it does to each of its budgets, which must be locked. post() does that for one change and stores
-- it. For many at once, their poster takes the budgets through posted() in memory, and calls save_changes().

CREATE OR REPLACE FUNCTION holdkeeper.held_after(budget holdkeeper.budget, change holdkeeper.change) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.held + change.held_change $$;

CREATE OR REPLACE FUNCTION holdkeeper.posted(INOUT budget holdkeeper.budget, change holdkeeper.change, at timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    budget.held := holdkeeper.held_after(budget, change);
    IF change.charge > 0 THEN
        budget.spent := budget.spent + change.charge;
    ELSIF change.charge < 0 OR change.cap_change <> 0 THEN
        budget := holdkeeper.with_each_cap_changed(budget, change);
    ELSE
        RETURN;
    END IF;
    IF budget.spent >= budget.warn_from THEN
        budget := holdkeeper.warned(budget, at);
    END IF;
END $$;

-- A give-back frees more of one cap than of another, and a grant can arm a warning again.
CREATE OR REPLACE FUNCTION holdkeeper.with_each_cap_changed(budget holdkeeper.budget, change holdkeeper.change)
RETURNS holdkeeper.budget LANGUAGE plpgsql STABLE AS $$
DECLARE
    under holdkeeper.period_cap;
    caps holdkeeper.period_cap[] := '{}';
BEGIN
    FOR under IN SELECT * FROM holdkeeper.caps_of(budget) LOOP
        under.cap := CASE WHEN change.kind = 'cap_raised' THEN holdkeeper.granted_cap(budget, under)
                          ELSE under.cap + coalesce(change.cap_change, 0) END;
        under.spent := under.spent + change.charge + holdkeeper.outside_period(budget, under, change.undone);
        caps := array_append(caps, under);
    END LOOP;
    RETURN holdkeeper.with_caps(budget, caps);
END $$;

-- For a change that is no grant or give-back. `budgets` are its own, in its order.
CREATE OR REPLACE FUNCTION holdkeeper.post(change holdkeeper.change, budgets holdkeeper.budget[], at timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    has_charge CONSTANT boolean := change.charge <> 0;
    new holdkeeper.budget;
    day date;
BEGIN
    FOREACH new IN ARRAY budgets LOOP
        new := holdkeeper.posted(new, change, at);
        UPDATE holdkeeper.budget SET held = new.held, spent = new.spent, warn_from = new.warn_from, used_at = at
        WHERE tenant_id = new.tenant_id;
        CONTINUE WHEN NOT has_charge;
        day := holdkeeper.local_day(new, at);
        IF new.tenant_id = change.budgets[1] THEN
            INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, hold_version, reference, day)
            VALUES (at, new.tenant_id, change.budgets[2:], trim_scale(change.charge), change.op, change.hold_id,
                    change.hold_version, change.reference, day);
        END IF;
        INSERT INTO holdkeeper.daily_total AS total (tenant_id, period, spent_usd)
        VALUES (new.tenant_id, day, change.charge)
        ON CONFLICT (tenant_id, period) DO UPDATE SET spent_usd = total.spent_usd + excluded.spent_usd;
        INSERT INTO holdkeeper.quarter_total AS total (tenant_id, starts_at, spent)
        VALUES (new.tenant_id, holdkeeper.quarter_of(at), change.charge)
        ON CONFLICT (tenant_id, starts_at) DO UPDATE SET spent = total.spent + excluded.spent;
    END LOOP;
    RETURN holdkeeper.record_change(change, at);
END $$;

-- Writes the changes' records and charges, and the budgets as they leave them. `names` are those of the budgets.
CREATE OR REPLACE FUNCTION holdkeeper.save_changes(
    changes holdkeeper.change[], budgets holdkeeper.budget[], names text[], at timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    change holdkeeper.change;
BEGIN
    INSERT INTO holdkeeper.audit_pending (
        at, kind, actor, role, policy, tenant_id, also, hold_id, state, expires_at, amount, held_change, charge)
    SELECT at, kind, actor, (SELECT session_user::text), policy, each.budgets[1], each.budgets[2:], hold_id, state, expires_at,
           amount, held_change, charge
    FROM unnest(changes) each WHERE kind IS NOT NULL;

    -- Written even when the totals are as they were: a caller at REPEATABLE READ must find the row changed.
    -- The rows all exist. Unlike an UPDATE, this needs no join.
    INSERT INTO holdkeeper.budget (tenant_id, held, period, cap, spent, first_day, end_day, other_caps, warn_from)
    SELECT tenant_id, held, period, cap, spent, first_day, end_day, other_caps, warn_from FROM unnest(budgets)
    ON CONFLICT (tenant_id) DO UPDATE SET
        held = excluded.held, period = excluded.period, cap = excluded.cap, spent = excluded.spent,
        first_day = excluded.first_day, end_day = excluded.end_day, other_caps = excluded.other_caps,
        warn_from = excluded.warn_from, used_at = at;

    FOREACH change IN ARRAY changes LOOP
        IF change.charge <> 0 THEN
            RETURN holdkeeper.save_charges(changes, budgets, names, at);
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- Each charge is stored once, and added to the day's and the quarter's total of each of its budgets.
CREATE OR REPLACE FUNCTION holdkeeper.save_charges(
    changes holdkeeper.change[], locked holdkeeper.budget[], names text[], at timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    change holdkeeper.change;
    name text;
    slot integer;
    sums numeric[] := '{}';  -- for each of the budgets
    ignored boolean;
BEGIN
    FOREACH change IN ARRAY changes LOOP
        CONTINUE WHEN change.charge = 0;
        FOREACH name IN ARRAY change.budgets LOOP
            slot := array_position(names, name);
            sums[slot] := coalesce(sums[slot], 0) + change.charge;
        END LOOP;
        IF change.undone IS NOT NULL THEN
            ignored := holdkeeper.backdate(change, at);
        END IF;
    END LOOP;

    INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, hold_version, reference, day)
    SELECT at, budgets[1], budgets[2:], trim_scale(charge), op, hold_id, hold_version, reference,
           holdkeeper.local_day(locked[array_position(names, budgets[1])], at)
    FROM unnest(changes) WHERE charge <> 0;

    INSERT INTO holdkeeper.daily_total AS total (tenant_id, period, spent_usd)
    SELECT names[place], holdkeeper.local_day(locked[place], at), sums[place]
    FROM generate_subscripts(sums, 1) place WHERE sums[place] <> 0
    ON CONFLICT (tenant_id, period) DO UPDATE SET spent_usd = total.spent_usd + excluded.spent_usd;

    INSERT INTO holdkeeper.quarter_total AS total (tenant_id, starts_at, spent)
    SELECT names[place], holdkeeper.quarter_of(at), sums[place]
    FROM generate_subscripts(sums, 1) place WHERE sums[place] <> 0
    ON CONFLICT (tenant_id, starts_at) DO UPDATE SET spent = total.spent + excluded.spent;
    RETURN true;
END $$;

-- An expiry charges nothing, so it needs only the first step of posted(). The sweeper has the hold locked already, so
-- it must not wait for a budget: one that is locked raises HK001.
CREATE OR REPLACE FUNCTION holdkeeper.post_expiry(change holdkeeper.change, at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    name text;
    is_on_credit boolean := false;
BEGIN
    FOREACH name IN ARRAY change.budgets LOOP
        UPDATE holdkeeper.budget SET held = holdkeeper.held_after(budget, change)
        WHERE tenant_id = (
            SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING prepaid OR is_on_credit INTO is_on_credit;
        CONTINUE WHEN FOUND;
        -- A hold that was edited by hand may name a budget that does not exist.
        IF EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name) THEN
            RAISE EXCEPTION 'budget is locked' USING ERRCODE = 'HK001', DETAIL = name;
        END IF;
    END LOOP;
    RETURN CASE WHEN is_on_credit THEN holdkeeper.post_expiry_to_credit(change, at)
                ELSE holdkeeper.record_change(change, at) END;
END $$;
