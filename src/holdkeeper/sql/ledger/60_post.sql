-- Posting: the one way in which a change reaches budgets, whether from a call, an expiry or a hold inserted by hand.
-- posted() says what it does to each of its budgets, which must be locked. 61_save.sql stores the result.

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

-- An expiry charges nothing, so it needs only the first step of posted(). The sweeper has the hold locked already, so
-- it must not wait for a budget: one that is locked raises HK001.
CREATE OR REPLACE FUNCTION holdkeeper.post_expiry(change holdkeeper.change, at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    name text;
    has_prepaid boolean := false;  -- the hold's `is_on_credit` would miss one that is older than its budget's credit
BEGIN
    FOREACH name IN ARRAY change.budgets LOOP
        UPDATE holdkeeper.budget SET held = holdkeeper.held_after(budget, change)
        WHERE tenant_id = (
            SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING prepaid OR has_prepaid INTO has_prepaid;
        CONTINUE WHEN FOUND;
        -- A hold that was edited by hand may name a budget that does not exist.
        IF EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name) THEN
            RAISE EXCEPTION 'budget is locked' USING ERRCODE = 'HK001', DETAIL = name;
        END IF;
    END LOOP;
    RETURN CASE WHEN has_prepaid THEN holdkeeper.post_expiry_to_credit(change, at)
                ELSE holdkeeper.record_change(change, at) END;
END $$;
