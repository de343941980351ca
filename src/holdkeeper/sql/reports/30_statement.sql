-- `statement`: a page of what has touched one budget, with its balance after each entry.
--
-- A page first finds the span of time that holds its entries, and then reads all that happened in that span. So it
-- reads about as many rows however long the budget's history is.

DROP TYPE IF EXISTS holdkeeper.entry, holdkeeper.statement_cursor CASCADE;
CREATE TYPE holdkeeper.entry AS (
    at        timestamptz,
    day       date,
    kind      text,
    amount    numeric,
    tenant    text,
    hold_id   uuid,
    reference text,
    note      text,
    category  text,
    metadata  jsonb,
    change    numeric,  -- to credit less spend
    stage     integer,  -- within one instant: 1 for credit, 2 for charges, 3 for the expiries that calls caused,
                        -- 4 for sums of pruned charges
    number    bigint    -- within a stage
);
-- Where a page ended. It carries the balance, so that the next page need not add up the past again.
CREATE TYPE holdkeeper.statement_cursor AS (
    at      timestamptz,
    place   bigint,  -- among the entries of that instant
    opening numeric, -- the balance just before that instant
    pruned  bigint   -- how many of the budget's charges were pruned, if that instant is not after them all
);

-- NULL unless charges around a cursor have become a sum since it was made, so that the next page would not fit on.
CREATE OR REPLACE FUNCTION holdkeeper.statement_refusal(budget text, after holdkeeper.statement_cursor) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN after.at <= holdkeeper.last_pruned_at(budget)
                 AND after.pruned IS DISTINCT FROM holdkeeper.pruned_charges(budget)
                THEN holdkeeper.refusal('invalid_input', 'This part of the statement has been pruned since the last '
                                        'page was read; begin again at the first page.') END
$$;

-- A grant's category and reference. One that is not stored yet is a renewal, under the allowance's present terms.
CREATE OR REPLACE FUNCTION holdkeeper.grant_names(tenant text, grant_number integer)
RETURNS TABLE (reference text, category text) LANGUAGE sql STABLE AS $$
    SELECT coalesce(stored.reference, holdkeeper.allowance_prefix() || grant_number::text),
           CASE WHEN grant_number > last_grant THEN allowance ->> 'category' ELSE stored.category END
    FROM holdkeeper.credit_account account
    LEFT JOIN holdkeeper.credit_grant stored ON (stored.number, stored.tenant_id) = (grant_number, account.tenant_id)
    WHERE account.tenant_id = tenant
$$;

-- A budget's grants and expiries in a span of time. `due` are the moves that are not stored yet.
CREATE OR REPLACE FUNCTION holdkeeper.credit_entries(
    budget holdkeeper.budget, due holdkeeper.credit_move[], since timestamptz, until timestamptz
) RETURNS SETOF holdkeeper.entry LANGUAGE sql STABLE AS $$
    WITH moves AS (
        SELECT at, day, kind, grant_number, amount, hold_id, reference, id, 0 AS ordinality FROM holdkeeper.credit_move
        WHERE tenant_id = budget.tenant_id AND at BETWEEN since AND until
        UNION ALL
        SELECT at, day, kind, grant_number, amount, hold_id, reference, id, ordinality FROM unnest(due) WITH ORDINALITY
        WHERE at BETWEEN since AND until
    ), ordered AS (
        SELECT *, row_number() OVER instant AS number,
               hold_id IS NOT NULL OR bool_or(kind = 'ended' OR amount < 0) OVER instant AS follows_call
        FROM moves WINDOW instant AS (PARTITION BY at ORDER BY id, ordinality)
    ), merged AS (  -- a refund can expire several pieces of one grant
        SELECT at, day, kind, grant_number, hold_id, reference,
               CASE WHEN kind = 'expired' AND follows_call THEN 3 ELSE 1 END AS stage, min(number) AS number,
               trim_scale(sum(holdkeeper.cap_change_of(kind, amount))) AS change
        FROM ordered WHERE kind IN ('granted', 'renewed', 'debited', 'expired') GROUP BY 1, 2, 3, 4, 5, 6, 7
    )
    SELECT at, day, CASE WHEN kind = 'expired' THEN 'expiry' ELSE 'grant' END, change, budget.tenant_id, hold_id,
           coalesce(merged.reference, names.reference), NULL::text, category, NULL::jsonb, change, stage, number
    FROM merged, holdkeeper.grant_names(budget.tenant_id, grant_number) names
    UNION ALL  -- the grants that raised its caps, and so are no credit
    SELECT at, day, 'grant', trim_scale(amount), tenant_id, NULL, reference, note, NULL,
           NULL, 0, 1, row_number() OVER (ORDER BY receipt.ctid)
    FROM holdkeeper.receipt, LATERAL (
        SELECT day FROM holdkeeper.granted
        WHERE (tenant_id, at, amount) = (receipt.tenant_id, receipt.at, receipt.amount) LIMIT 1) raised
    WHERE op = 'grant' AND tenant_id = budget.tenant_id AND at BETWEEN since AND until
$$;

CREATE OR REPLACE FUNCTION holdkeeper.charge_entries(budget text, days date[], since timestamptz, until timestamptz)
RETURNS SETOF holdkeeper.entry LANGUAGE sql STABLE AS $$
    SELECT at, day, CASE kind WHEN 'refund' THEN 'refund' WHEN 'adjust' THEN 'adjustment' ELSE 'charge' END, amount,
           tenant_id, hold_id, reference, note, NULL::text, metadata, -amount, 2, row_number() OVER (ORDER BY stored_at)
    FROM holdkeeper.budget_charge WHERE budget_id = budget AND day = ANY (days) AND at BETWEEN since AND until
$$;

-- A day's pruned charges are one entry, at the time of the last of them.
CREATE OR REPLACE FUNCTION holdkeeper.pruned_entries(budget text, since timestamptz, until timestamptz)
RETURNS SETOF holdkeeper.entry LANGUAGE sql STABLE AS $$
    SELECT last_at, day, 'pruned', trim_scale(charged), tenant_id, NULL::uuid, '',
           format('The sum of this day''s pruned charges (%s)', charges), NULL::text, NULL::jsonb, -charged, 4,
           (day - '1970-01-01')::bigint
    FROM holdkeeper.pruned_total
    WHERE tenant_id = budget AND day BETWEEN holdkeeper.utc_day(since) - 1 AND holdkeeper.utc_day(until) + 1
      AND last_at BETWEEN since AND until
$$;

-- The times of up to `wanted` of a budget's charges, from the start of a span or from its end. They need not be the
-- very nearest, but the nearer they are, the less a page reads. Days overlap when members are in different zones, so
-- this looks beyond the first day that has enough.
CREATE OR REPLACE FUNCTION holdkeeper.nearest_charge_times(
    budget text, days date[], since timestamptz, until timestamptz, wanted integer, newest_first boolean,
    OUT times timestamptz[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    EXECUTE format('SELECT ARRAY(
        SELECT at FROM (
            SELECT at FROM (SELECT day FROM unnest($2) day ORDER BY day %1$s) chosen, LATERAL (
                SELECT at FROM holdkeeper.budget_charge
                WHERE budget_id = $1 AND day = chosen.day AND at BETWEEN $3 AND $4 ORDER BY at %1$s LIMIT $5) of_day
            LIMIT 2 * $5) found
        ORDER BY at %1$s LIMIT $5)', CASE WHEN newest_first THEN 'DESC' END)
    INTO times USING budget, days, since, until, wanted;
END $$;

-- The same for the instants of its grants and expiries.
CREATE OR REPLACE FUNCTION holdkeeper.nearest_credit_times(
    budget text, due holdkeeper.credit_move[], first_day date, last_day date, since timestamptz,
    until timestamptz, wanted integer, newest_first boolean, OUT times timestamptz[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    EXECUTE format($query$SELECT ARRAY(
        SELECT DISTINCT at FROM (
            SELECT tenant_id, at, day, kind FROM holdkeeper.credit_move
            UNION ALL SELECT tenant_id, at, day, kind FROM unnest($2)
            UNION ALL SELECT tenant_id, at, day, 'granted' FROM holdkeeper.granted) every
        WHERE tenant_id = $1 AND day BETWEEN $3 AND $4 AND at BETWEEN $5 AND $6
          AND kind IN ('granted', 'renewed', 'debited', 'expired')
        ORDER BY at %s LIMIT $7)$query$, CASE WHEN newest_first THEN 'DESC' END)
    INTO times USING budget, due, first_day, last_day, since, until, wanted;
END $$;

-- A prepaid budget's credit less spend just before `since`, the start of a quarter, worked back from what it is now.
CREATE OR REPLACE FUNCTION holdkeeper.balance_before(
    budget holdkeeper.budget, due holdkeeper.credit_move[], since timestamptz
) RETURNS numeric LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Its totals go with its pruned charges, so up to here it adds up their sums and the charges that are left.
    totals_from CONSTANT timestamptz := greatest(
        since, holdkeeper.quarter_of(holdkeeper.last_pruned_at(budget.tenant_id)) + interval '15 minutes');
    days CONSTANT date[] := CASE WHEN totals_from > since THEN
        holdkeeper.charge_days(holdkeeper.utc_day(since) - 1, holdkeeper.utc_day(totals_from) + 1) END;
BEGIN
    RETURN budget.cap - budget.spent
        - (SELECT coalesce(sum(change), 0) FROM holdkeeper.credit_entries(budget, due, since, 'infinity'))
        + (SELECT coalesce(sum(spent - backdated), 0) FROM holdkeeper.quarter_total
           WHERE tenant_id = budget.tenant_id AND starts_at >= totals_from)
        + CASE WHEN budget.quarter >= totals_from THEN budget.quarter_spent ELSE 0 END
        + CASE WHEN totals_from = since THEN 0 ELSE (
            SELECT coalesce(sum(amount), 0) FROM (
                SELECT amount FROM holdkeeper.pruned_entries(budget.tenant_id, since, totals_from)
                UNION ALL
                SELECT amount FROM holdkeeper.charge_entries(budget.tenant_id, days, since, totals_from)
                WHERE at < totals_from) earlier) END;
END $$;

-- The span of time that holds the next `wanted` entries of these days, beyond the instant `passed` if there is one.
CREATE OR REPLACE FUNCTION holdkeeper.page_span(
    budget holdkeeper.budget, due holdkeeper.credit_move[], first_day date, last_day date, passed timestamptz,
    wanted integer, newest_first boolean, OUT since timestamptz, OUT until timestamptz
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    times timestamptz[];
BEGIN
    since := greatest((first_day - 1)::timestamp AT TIME ZONE 'UTC',
                      CASE WHEN NOT newest_first THEN passed + interval '1 us' END);
    until := least((last_day + 2)::timestamp AT TIME ZONE 'UTC',
                   CASE WHEN newest_first THEN passed - interval '1 us' END);
    times := holdkeeper.nearest_charge_times(
        budget.tenant_id,
        holdkeeper.charge_days(greatest(first_day, holdkeeper.utc_day(since) - 1),
                               least(last_day, holdkeeper.utc_day(until) + 1)),
        since, until, wanted, newest_first);
    IF cardinality(times) = wanted THEN  -- credit beyond them cannot be on this page
        since := CASE WHEN newest_first THEN times[wanted] ELSE since END;
        until := CASE WHEN newest_first THEN until ELSE times[wanted] END;
    END IF;
    times := times || holdkeeper.nearest_credit_times(
        budget.tenant_id, due, first_day, last_day, since, until, wanted, newest_first);
    times := times || ARRAY(
        SELECT at FROM holdkeeper.pruned_entries(budget.tenant_id, since, until)
        WHERE day BETWEEN first_day AND last_day);
    SELECT least(min(at), passed), greatest(max(at), passed) INTO since, until
    FROM (SELECT at FROM unnest(times) at ORDER BY CASE WHEN newest_first THEN at END DESC, at LIMIT wanted) page;
END $$;

-- A NULL day leaves that end open. `place`, `opening` and `pruned` make a cursor, with `at`.
-- Sums do not say when in their day the charges came, so there is no balance before the last of them.
CREATE OR REPLACE FUNCTION holdkeeper.statement_report(
    name text, first_day date, last_day date, after holdkeeper.statement_cursor, wanted integer, newest_first boolean
) RETURNS TABLE (
    at timestamptz, day date, kind text, amount numeric, balance numeric, tenant text, hold_id uuid, reference text,
    note text, category text, metadata jsonb, place bigint, opening numeric, pruned bigint
) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off AS $$
#variable_conflict use_column
DECLARE
    now CONSTANT timestamptz := holdkeeper.clock();
    stored CONSTANT holdkeeper.budget := holdkeeper.stored_budget(name);
    budget CONSTANT holdkeeper.budget := CASE  -- with its settings, but not its totals, which few pages need
        WHEN holdkeeper.needs_resolving(stored, false) THEN holdkeeper.resolved(stored) ELSE stored END;
    due CONSTANT holdkeeper.credit_move[] := ARRAY(SELECT made FROM holdkeeper.due_moves(stored, now) made);
    pruned_until CONSTANT timestamptz := coalesce(holdkeeper.last_pruned_at(name), '-infinity');
    since timestamptz;
    until timestamptz;
    days date[];
    known_at timestamptz := after.at;  -- the balance just before this instant is `known`
    known numeric := after.opening;
BEGIN
    first_day := coalesce(first_day, '-infinity');
    last_day := coalesce(last_day, 'infinity');
    SELECT * INTO since, until
    FROM holdkeeper.page_span(budget, due, first_day, last_day, after.at, wanted, newest_first);
    IF since IS NULL THEN
        RETURN;
    ELSIF budget.prepaid AND known_at IS NULL THEN
        -- The span grows to the edge of a quarter, where the balance can be had from totals.
        known_at := holdkeeper.quarter_of(CASE WHEN newest_first THEN until + interval '15 minutes' ELSE since END);
        since := least(since, known_at);
        until := greatest(until, known_at - interval '1 us');
        known := CASE WHEN NOT newest_first AND NOT isfinite(first_day) THEN 0
                      ELSE holdkeeper.balance_before(holdkeeper.in_period(budget, now), due, known_at) END;
    END IF;
    days := holdkeeper.charge_days(holdkeeper.utc_day(since) - 1, holdkeeper.utc_day(until) + 1);
    -- The span may have charges of other days. They are not shown, so only a balance needs them.
    IF NOT budget.prepaid THEN
        days := ARRAY(SELECT day FROM unnest(days) day WHERE day BETWEEN first_day AND last_day);
    END IF;

    RETURN QUERY
    WITH entries AS (
        SELECT * FROM holdkeeper.credit_entries(budget, due, since, until)
        UNION ALL
        SELECT * FROM holdkeeper.charge_entries(name, days, since, until)
        UNION ALL
        SELECT * FROM holdkeeper.pruned_entries(name, since, until)
    ), summed AS (
        SELECT *, row_number() OVER (PARTITION BY at ORDER BY stage, number, reference) AS place,
               known - coalesce(sum(change) FILTER (WHERE at < known_at) OVER (), 0)
                   + sum(change) OVER (ORDER BY at) - sum(change) OVER (PARTITION BY at) AS opening,
               sum(change) OVER (PARTITION BY at ORDER BY stage, number, reference) AS change_so_far
        FROM entries
    )
    SELECT at, day, kind, amount,
           CASE WHEN (at, stage) >= (pruned_until, 4) THEN trim_scale(opening + change_so_far) END,
           tenant, hold_id, reference, note, category, metadata, place, trim_scale(opening),
           CASE WHEN at <= pruned_until THEN (SELECT holdkeeper.pruned_charges(name)) END
    FROM summed
    WHERE day BETWEEN first_day AND last_day
      AND (at = after.at AND CASE WHEN newest_first THEN place >= after.place ELSE place <= after.place END) IS NOT TRUE
    ORDER BY CASE WHEN newest_first THEN at END DESC, CASE WHEN newest_first THEN place END DESC, at, place
    LIMIT wanted;
END $$;
