-- A give-back is a refund, or a settle below what a hold has charged. It undoes that hold's charges, the latest first,
-- and counts against caps where they did. So yesterday's refund makes no room today.

-- The parts of its hold's charges that a give-back undoes. `unsaved` are the changes before it in its batch.
CREATE OR REPLACE FUNCTION holdkeeper.undone_by(
    give_back holdkeeper.change, unsaved holdkeeper.change[], now timestamptz, OUT undone holdkeeper.dated_amount[]
) LANGUAGE plpgsql AS $$
DECLARE
    to_undo numeric := -give_back.charge;
    to_skip numeric := 0;  -- what the give-backs passed so far have undone already
    part holdkeeper.dated_amount;
    standing numeric;
BEGIN
    FOR part IN
        SELECT at, amount FROM (
            SELECT at, amount, hold_version FROM holdkeeper.charge WHERE hold_id = give_back.hold_id
            UNION ALL
            SELECT now, charge, hold_version FROM unnest(unsaved) WHERE hold_id = give_back.hold_id) charges
        ORDER BY hold_version DESC NULLS LAST, at DESC, amount
    LOOP
        standing := part.amount - to_skip;
        to_skip := greatest(-standing, 0);
        CONTINUE WHEN standing <= 0;
        part.amount := least(standing, to_undo);
        undone := array_append(undone, part);
        to_undo := to_undo - part.amount;
        EXIT WHEN to_undo = 0;
    END LOOP;
END $$;

-- How much of them lies before a cap's current period, and so frees no room in it.
CREATE OR REPLACE FUNCTION holdkeeper.outside_period(
    budget holdkeeper.budget, cap holdkeeper.period_cap, undone holdkeeper.dated_amount[]
) RETURNS numeric LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(amount), 0) FROM unnest(undone)
            WHERE holdkeeper.local_day(budget, at) NOT BETWEEN cap.first_day AND cap.end_day - 1);
END $$;

-- A give-back is added to the present quarter like any charge. This moves it to those of its charges.
CREATE OR REPLACE FUNCTION holdkeeper.backdate(give_back holdkeeper.change, now timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.quarter_total AS total (tenant_id, starts_at, spent, backdated)
    SELECT name, holdkeeper.quarter_of(moved.at), sum(moved.amount), sum(moved.amount)
    FROM unnest(give_back.budgets) name, unnest(give_back.undone) part,
         LATERAL (VALUES (now, part.amount), (part.at, -part.amount)) moved(at, amount)
    GROUP BY 1, 2 HAVING sum(moved.amount) <> 0
    ON CONFLICT (tenant_id, starts_at) DO UPDATE
    SET spent = total.spent + excluded.spent, backdated = total.backdated + excluded.backdated;
    RETURN true;
END $$;
