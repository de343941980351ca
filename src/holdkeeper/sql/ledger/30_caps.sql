-- A budget's caps: their periods, and what they have available.
--
-- The columns cap, spent, period, first_day and end_day hold the cap with the least available; other_caps holds the
-- rest. A charge adds the same to every cap, so that one stays the tightest, and a plain call needs only the columns.

DROP TYPE IF EXISTS holdkeeper.period_cap CASCADE;
CREATE TYPE holdkeeper.period_cap AS (
    period    text,
    cap       numeric,  -- with the period's grants; NULL is unlimited
    spent     numeric,
    first_day date,
    end_day   date      -- the first of the next period
);

CREATE OR REPLACE FUNCTION holdkeeper.local_day(budget holdkeeper.budget, at timestamptz) RETURNS date
LANGUAGE sql STABLE AS $$ SELECT (at AT TIME ZONE budget.timezone)::date $$;

-- Where the clocks go back to midnight, PostgreSQL takes the later one; the end of the day before is the first.
CREATE OR REPLACE FUNCTION holdkeeper.day_start(budget holdkeeper.budget, day date) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN isfinite(day) THEN least(
        day::timestamp AT TIME ZONE budget.timezone,
        (day - interval '1 s') AT TIME ZONE budget.timezone + interval '1 s') END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.resets_at(budget holdkeeper.budget) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT coalesce(holdkeeper.day_start(budget, budget.end_day), budget.renews_at) $$;

CREATE OR REPLACE FUNCTION holdkeeper.quarter_of(at timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$ SELECT date_bin('15 minutes', at, 'epoch') $$;

-- A block or a cap of 0 refuses every hold: even one of 0, and even when a negative adjustment has left room.
CREATE OR REPLACE FUNCTION holdkeeper.allows_nothing(budget holdkeeper.budget) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.mode = 'blocked' OR (budget.cap = 0 AND NOT budget.prepaid) $$;

CREATE OR REPLACE FUNCTION holdkeeper.room(budget holdkeeper.budget) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.cap - budget.spent - budget.held $$;

CREATE OR REPLACE FUNCTION holdkeeper.lacks_room(budget holdkeeper.budget, amount numeric) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT holdkeeper.room(budget) < amount OR holdkeeper.allows_nothing(budget) $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_refused_by(budget holdkeeper.budget, amount numeric) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT holdkeeper.lacks_room(budget, amount) AND budget.mode <> 'observe' $$;

CREATE OR REPLACE FUNCTION holdkeeper.available(budget holdkeeper.budget) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN budget.mode = 'blocked' THEN 0
                WHEN holdkeeper.allows_nothing(budget) THEN least(holdkeeper.room(budget), 0)
                ELSE holdkeeper.room(budget) END
$$;

-- All of a budget's caps. The others store their `spent` as the difference from the row's.
CREATE OR REPLACE FUNCTION holdkeeper.caps_of(budget holdkeeper.budget) RETURNS SETOF holdkeeper.period_cap
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
    RETURN NEXT ROW(budget.period, budget.cap, budget.spent, budget.first_day, budget.end_day);
    IF budget.other_caps IS NOT NULL THEN
        RETURN QUERY SELECT period, cap, budget.spent + spent, first_day, end_day
                     FROM jsonb_populate_recordset(NULL::holdkeeper.period_cap, budget.other_caps);
    END IF;
END $$;

-- The budget as if this were its only cap.
CREATE OR REPLACE FUNCTION holdkeeper.under_cap(INOUT budget holdkeeper.budget, cap holdkeeper.period_cap)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    budget.period := cap.period;
    budget.cap := cap.cap;
    budget.spent := cap.spent;
    budget.first_day := cap.first_day;
    budget.end_day := cap.end_day;
    budget.other_caps := NULL;
END $$;

-- The `warn_from` of a budget whose caps have changed. Any event may be due, so the next look must not be skipped.
CREATE OR REPLACE FUNCTION holdkeeper.warn_at_once(budget holdkeeper.budget) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN budget.settings ?| '{warn_at, warn_below}' THEN '-Infinity'::numeric END
$$;

-- The budget with these caps. Of two with the same available, the one that resets later is the one to wait for.
CREATE OR REPLACE FUNCTION holdkeeper.with_caps(INOUT budget holdkeeper.budget, caps holdkeeper.period_cap[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tightest CONSTANT holdkeeper.period_cap := (
        SELECT c FROM unnest(caps) c
        ORDER BY c.cap = 0 DESC, c.cap - c.spent, c.end_day DESC, c.first_day, c.period LIMIT 1);
BEGIN
    budget := holdkeeper.under_cap(budget, tightest);
    budget.other_caps := (
        SELECT jsonb_agg(to_jsonb(c) || jsonb_build_object('spent', c.spent - tightest.spent) ORDER BY c.period)
        FROM unnest(caps) c WHERE c.period <> tightest.period);
    budget.warn_from := holdkeeper.warn_at_once(budget);
END $$;

-- A cap as it is set, with the grants of its period. Negative ones cannot take it below 0.
-- For a prepaid budget this is 0; see with_credit().
CREATE OR REPLACE FUNCTION holdkeeper.granted_cap(budget holdkeeper.budget, cap holdkeeper.period_cap) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
DECLARE
    amount CONSTANT numeric := budget.settings -> 'caps' ->> cap.period;
    since CONSTANT timestamptz := coalesce(holdkeeper.day_start(budget, cap.first_day), '-infinity');
    until CONSTANT timestamptz := coalesce(holdkeeper.day_start(budget, cap.end_day), 'infinity');
BEGIN
    RETURN CASE WHEN amount > 0 THEN greatest(0, amount + (
        SELECT coalesce(sum(granted.amount), 0) FROM holdkeeper.granted
        WHERE tenant_id = budget.tenant_id AND at >= since AND at < until)) ELSE amount END;
END $$;

-- One of a budget's caps, with what has been charged and granted in the `period` that has `today`.
CREATE OR REPLACE FUNCTION holdkeeper.summed_cap(
    budget holdkeeper.budget, period text, today date, OUT cap holdkeeper.period_cap
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz;
    until timestamptz;
BEGIN
    cap.period := period;
    IF period = 'lifetime' THEN
        cap.first_day := '-infinity';
        cap.end_day := 'infinity';
        cap.spent := (  -- the same sum as that of its quarters, from fewer rows
            SELECT coalesce(sum(spent_usd), 0) FROM holdkeeper.daily_total WHERE tenant_id = budget.tenant_id);
    ELSE
        cap.first_day := date_trunc(period, today::timestamp);
        cap.end_day := cap.first_day + ('1 ' || period)::interval;
        since := holdkeeper.day_start(budget, cap.first_day);
        until := holdkeeper.day_start(budget, cap.end_day);
        cap.spent := (
            SELECT coalesce(sum(spent), 0) FROM holdkeeper.quarter_total
            WHERE tenant_id = budget.tenant_id AND starts_at >= since AND starts_at < until
        ) + CASE WHEN budget.quarter >= since AND budget.quarter < until THEN budget.quarter_spent ELSE 0 END;
    END IF;
    cap.cap := holdkeeper.granted_cap(budget, cap);
END $$;

-- The budget with its caps as of the periods that `at` lies in. No job resets anything: the first call of a new
-- period, or after a change of settings, sums what lies between each period's two ends.
CREATE OR REPLACE FUNCTION holdkeeper.with_spend_summed(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    caps holdkeeper.period_cap[];
BEGIN
    IF budget.prepaid AND budget.current_until > '-infinity' THEN  -- its one period has no end
        RETURN;
    END IF;
    caps := ARRAY(SELECT holdkeeper.summed_cap(budget, period, holdkeeper.local_day(budget, at))
                  FROM jsonb_object_keys(coalesce(budget.settings -> 'caps', '{"month": null}')) period);
    budget := holdkeeper.with_caps(budget, caps);
    SELECT coalesce(holdkeeper.day_start(budget, max(first_day)), '-infinity'),
           coalesce(holdkeeper.day_start(budget, min(end_day)), 'infinity')
    INTO budget.current_from, budget.current_until FROM unnest(caps);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.has_current_totals(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT at >= budget.current_from AND at < budget.current_until $$;

-- The budget with its totals as they are at `at`.
CREATE OR REPLACE FUNCTION holdkeeper.in_period(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT holdkeeper.has_current_totals(budget, at) THEN
        budget := holdkeeper.with_spend_summed(budget, at);
        IF budget.prepaid THEN
            budget := holdkeeper.with_credit(budget, at);
        END IF;
    END IF;
END $$;
