-- Budgets: their periods, and what they have available.

CREATE OR REPLACE FUNCTION holdkeeper.local_day(budget holdkeeper.budget, at timestamptz) RETURNS date
LANGUAGE sql STABLE AS $$ SELECT (at AT TIME ZONE budget.timezone)::date $$;

-- A cap that was set to 0 allows nothing, not even a hold of 0, or what a negative adjustment has given back.
CREATE OR REPLACE FUNCTION holdkeeper.allows_nothing(budget holdkeeper.budget) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.cap = 0 AND NOT budget.prepaid $$;

CREATE OR REPLACE FUNCTION holdkeeper.available(budget holdkeeper.budget) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN holdkeeper.allows_nothing(budget) THEN least(-budget.spent - budget.held, 0)
                ELSE budget.cap - budget.spent - budget.held END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.quarter_of(at timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$ SELECT date_bin('15 minutes', at, 'epoch') $$;

CREATE OR REPLACE FUNCTION holdkeeper.period_has(budget holdkeeper.budget, day date) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT day >= budget.first_day AND day < budget.end_day $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_current(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT holdkeeper.period_has(budget, holdkeeper.local_day(budget, at)) $$;

-- The budget with `spent` as of the period that `at` lies in. No job resets anything: the first call of a new
-- period, or after a change of settings, sums what was charged between that period's two ends.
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
        budget.spent := (  -- the same sum as that of its quarters, from fewer rows
            SELECT coalesce(sum(spent_usd), 0) FROM holdkeeper.daily_total WHERE tenant_id = budget.tenant_id);
    ELSE
        budget.first_day := date_trunc(budget.period, today::timestamp);
        budget.end_day := budget.first_day + ('1 ' || budget.period)::interval;
        budget.spent := (
            SELECT coalesce(sum(spent), 0) FROM holdkeeper.quarter_total
            WHERE tenant_id = budget.tenant_id AND starts_at >= holdkeeper.day_start(budget, budget.first_day)
              AND starts_at < holdkeeper.day_start(budget, budget.end_day));
    END IF;
END $$;

-- Where the clocks go back to midnight, PostgreSQL takes the later one; the end of the day before is the first.
CREATE OR REPLACE FUNCTION holdkeeper.day_start(budget holdkeeper.budget, day date) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN isfinite(day) THEN least(
        day::timestamp AT TIME ZONE budget.timezone,
        (day - interval '1 s') AT TIME ZONE budget.timezone + interval '1 s') END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.lacks_room(budget holdkeeper.budget, amount numeric) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT holdkeeper.available(budget) < amount OR holdkeeper.allows_nothing(budget) $$;

-- Of the budgets that lack room for `amount`, the first with the least available.
CREATE OR REPLACE FUNCTION holdkeeper.tightest(budgets holdkeeper.budget[], amount numeric, OUT tightest holdkeeper.budget)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    budget holdkeeper.budget;
BEGIN
    FOREACH budget IN ARRAY budgets LOOP
        IF holdkeeper.lacks_room(budget, amount)
           AND (holdkeeper.available(budget) >= holdkeeper.available(tightest)) IS NOT TRUE THEN
            tightest := budget;
        END IF;
    END LOOP;
END $$;

-- These budgets, and all that they count against, however indirectly. The links of `except_from` are not followed.
CREATE OR REPLACE FUNCTION holdkeeper.reach(names text[], except_from text DEFAULT '') RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    added text[] := names;
BEGIN
    LOOP
        added := ARRAY(SELECT DISTINCT name FROM holdkeeper.budget, unnest(also) name
                       WHERE tenant_id = ANY (added) AND tenant_id <> except_from AND name <> ALL (names));
        EXIT WHEN added = '{}';
        names := names || added;
    END LOOP;
    RETURN names;
END $$;
