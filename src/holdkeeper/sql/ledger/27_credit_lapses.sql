-- What time does to credit: renewals, rollover, and lapses. Credit lapses when its grant ends. It is then kept for the
-- open holds that would have spent it, and the rest expires. Nothing here writes, so reads need no job, and work on a
-- standby. Start at credit_due().

DROP TYPE IF EXISTS holdkeeper.claim CASCADE;
-- What an open hold reserves beyond the credit that it keeps.
CREATE TYPE holdkeeper.claim AS (hold_id uuid, amount numeric);

-- The lots, cut into pieces that each lapse at one time. `times` are as renewals() gives them.
-- At a renewal all but the newest `rollover` of the allowance's credit lapses, so that credit lapses oldest first.
CREATE OR REPLACE FUNCTION holdkeeper.with_lapse_times(lots holdkeeper.lot[], times timestamptz[], rollover numeric)
RETURNS holdkeeper.lot[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    pieces holdkeeper.lot[] := '{}';
    rolling holdkeeper.lot[] := '{}';  -- the allowance's lots, oldest first
    lapsing numeric[] := '{}';         -- how much of them lapses at each renewal
    unlapsed numeric := 0;
    lot holdkeeper.lot;
    pair record;
BEGIN
    FOR lot IN SELECT * FROM unnest(lots) ORDER BY arrives_at, grant_number LOOP
        IF NOT lot.rolls_over THEN
            lot.lapses_at := lot.expires_at;
            pieces := array_append(pieces, lot);
            CONTINUE;
        ELSIF isfinite(lot.arrives_at) THEN  -- each renewal has a lot, though it may be empty
            lapsing := array_append(lapsing, greatest(unlapsed - rollover, 0));
            unlapsed := least(unlapsed, rollover);
        END IF;
        rolling := array_append(rolling, lot);
        unlapsed := unlapsed + lot.amount;
    END LOOP;
    FOR pair IN SELECT * FROM holdkeeper.allot(ARRAY(SELECT amount FROM unnest(rolling)), lapsing || unlapsed) LOOP
        lot := rolling[pair.supply];
        lot.amount := pair.amount;
        lot.lapses_at := times[pair.demand];
        pieces := array_append(pieces, lot);
    END LOOP;
    RETURN pieces;
END $$;

-- A budget's open holds. The index has those that were taken on credit, and only a bitmap scan can use it. If they do
-- not add up to `held`, it has some from before it was prepaid, or from version 1, and all open holds are searched.
-- `uncounted` are in the table, but not yet in `held`.
CREATE OR REPLACE FUNCTION holdkeeper.open_holds(budget holdkeeper.budget, uncounted uuid[]) RETURNS holdkeeper.hold[]
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on SET enable_seqscan = off SET jit = off AS $$
DECLARE
    holds CONSTANT holdkeeper.hold[] := ARRAY(
        SELECT hold FROM holdkeeper.hold
        WHERE is_on_credit AND (state = 'held') IS TRUE  -- which keeps the planner off the indexes of all open holds
          AND tenant_id || also @> ARRAY[budget.tenant_id COLLATE "C"] AND id <> ALL (uncounted));
BEGIN
    IF (SELECT sum(holdkeeper.reserved(hold)) FROM unnest(holds) hold) = budget.held THEN
        RETURN holds;
    END IF;
    RETURN ARRAY(SELECT hold FROM holdkeeper.hold
                 WHERE state = 'held' AND budget.tenant_id = ANY (tenant_id || also) AND id <> ALL (uncounted));
END $$;

-- The oldest first. It has the owner's rights, so that row-level security on holds changes no reader's figures.
CREATE OR REPLACE FUNCTION holdkeeper.claims_on(budget holdkeeper.budget, uncounted uuid[]) RETURNS holdkeeper.claim[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(hold.id, holdkeeper.reserved(hold) - (
            SELECT coalesce(sum(amount), 0) FROM holdkeeper.kept_credit
            WHERE (tenant_id, hold_id) = (budget.tenant_id, hold.id)))::holdkeeper.claim
        FROM unnest(holdkeeper.open_holds(budget, uncounted)) hold ORDER BY hold.created_at, hold.id);
END $$;

-- Allots the live credit, in spending order, to the claims. What a claim gets of a piece that lapses is kept for its
-- hold. The order changes only at a renewal, so this is done once for each period between the `times`.
CREATE OR REPLACE FUNCTION holdkeeper.kept_moves(
    pieces holdkeeper.lot[], claims holdkeeper.claim[], times timestamptz[], at timestamptz
) RETURNS SETOF holdkeeper.credit_move LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    needs numeric[] := ARRAY(SELECT greatest(amount, 0) FROM unnest(claims));
    -- Credit that is spent before any that lapses. Once it covers the claims, nothing more is kept.
    spent_first CONSTANT numeric := (
        SELECT coalesce(sum(amount), 0) FROM unnest(pieces)
        WHERE NOT isfinite(arrives_at)
          AND priority < (SELECT min(priority) FROM unnest(pieces) WHERE lapses_at <= at));
    since timestamptz;
    until timestamptz;
    live holdkeeper.lot[];
    piece holdkeeper.lot;
    pair record;
BEGIN
    FOREACH until IN ARRAY times || 'infinity'::timestamptz LOOP
        EXIT WHEN since >= at OR (SELECT coalesce(sum(need), 0) FROM unnest(needs) need) <= spent_first;
        live := ARRAY(
            SELECT p FROM unnest(pieces) p WHERE arrives_at < until AND (lapses_at <= since) IS NOT TRUE
            ORDER BY priority, CASE WHEN rolls_over THEN until ELSE expires_at END, grant_number, lapses_at);
        FOR pair IN SELECT * FROM holdkeeper.allot(ARRAY(SELECT amount FROM unnest(live)), needs) LOOP
            piece := live[pair.supply];
            IF piece.lapses_at <= least(until, at) THEN
                needs[pair.demand] := needs[pair.demand] - pair.amount;
                RETURN NEXT holdkeeper.new_move('kept', piece.grant_number, pair.amount, piece.lapses_at,
                                                piece.lapses_at, (claims[pair.demand]).hold_id);
            END IF;
        END LOOP;
        since := until;
    END LOOP;
END $$;

-- What becomes of the pieces that lapse by `at`.
CREATE OR REPLACE FUNCTION holdkeeper.lapse_moves(
    budget holdkeeper.budget, pieces holdkeeper.lot[], times timestamptz[], at timestamptz, uncounted uuid[]
) RETURNS holdkeeper.credit_move[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    kept holdkeeper.credit_move[] := '{}';
BEGIN
    IF budget.held > 0 AND EXISTS (SELECT FROM unnest(pieces) WHERE lapses_at <= at AND amount > 0) THEN
        kept := ARRAY(
            SELECT made FROM holdkeeper.kept_moves(pieces, holdkeeper.claims_on(budget, uncounted), times, at) made);
    END IF;
    RETURN kept || ARRAY(
        SELECT holdkeeper.new_move('expired', grant_number, sum(amount), lapses_at)
        FROM (SELECT grant_number, lapses_at, amount FROM unnest(pieces) WHERE lapses_at <= at
              UNION ALL SELECT grant_number, expires_at, -amount FROM unnest(kept)) unkept
        GROUP BY lapses_at, grant_number HAVING sum(amount) > 0 ORDER BY lapses_at, grant_number);
END $$;

-- The new `grants`, and the stored ones that have rolled over. Each expires when the last of its pieces lapses.
CREATE OR REPLACE FUNCTION holdkeeper.with_rollovers(
    account holdkeeper.credit_account, INOUT grants holdkeeper.credit_grant[], pieces holdkeeper.lot[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_stored CONSTANT integer := account.last_grant - cardinality(grants);
    rolled record;
    stored holdkeeper.credit_grant;
BEGIN
    FOR rolled IN
        SELECT grant_number, max(lapses_at) AS expires_at FROM unnest(pieces) WHERE lapses_at > expires_at GROUP BY 1
    LOOP
        IF rolled.grant_number > last_stored THEN
            grants[rolled.grant_number - last_stored].expires_at := rolled.expires_at;
        ELSE
            SELECT * INTO stored FROM holdkeeper.credit_grant
            WHERE (tenant_id, number) = (account.tenant_id, rolled.grant_number);
            stored.expires_at := rolled.expires_at;
            grants := array_append(grants, stored);
        END IF;
    END LOOP;
END $$;

-- All that has happened to a prepaid budget's credit by `at` and is not stored yet. Its `spent` must be summed.
-- Every change first stores this, so the unpaid costs come before all that is due, and the open holds are as they were.
CREATE OR REPLACE FUNCTION holdkeeper.credit_due(
    budget holdkeeper.budget, at timestamptz, uncounted uuid[] DEFAULT '{}', OUT due holdkeeper.credit_change
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    account holdkeeper.credit_account := holdkeeper.account_of(budget);
    lots holdkeeper.lot[] := holdkeeper.lots_of(account);
    renewed CONSTANT record := holdkeeper.renewals(account, at);
    times CONSTANT timestamptz[] := renewed.times;
    amount CONSTANT numeric := coalesce(account.allowance ->> 'amount', '0');
    grants holdkeeper.credit_grant[] := '{}';
    moves holdkeeper.credit_move[] := '{}';
    made holdkeeper.credit_grant;
    paid record;
BEGIN
    account := renewed.account;
    FOR place IN 1 .. cardinality(times) LOOP
        EXIT WHEN times[place] > at;
        IF account.allowance IS NOT NULL THEN
            account.last_grant := account.last_grant + 1;
            made := holdkeeper.new_grant(
                account.tenant_id, account.last_grant, NULL, amount, account.allowance, times[place], times[place + 1]);
            grants := array_append(grants, made);
            moves := array_append(
                moves, holdkeeper.new_move('renewed', made.number, amount, made.granted_at, made.expires_at));
        END IF;
        lots := array_append(
            lots, ROW(made.number, amount, made.priority, made.expires_at, true, times[place], NULL)::holdkeeper.lot);
    END LOOP;

    paid := holdkeeper.pay(
        lots, budget.spent - account.used, account.to_take_back, least(at, account.current_until - interval '1 us'));
    lots := holdkeeper.with_lapse_times(paid.lots, times, coalesce(account.allowance ->> 'rollover', '0')::numeric);
    moves := holdkeeper.lapse_moves(budget, lots, times, at, uncounted) || moves || paid.moves
        -- Only a give-back from before an upgrade, or while the budget was not prepaid, can be waiting here.
        || ARRAY(SELECT back FROM holdkeeper.give_back_moves(account, budget.spent, at) back);

    due.account := account;
    due.grants := holdkeeper.with_rollovers(account, grants, lots);
    due.moves := ARRAY(SELECT moves[place] FROM generate_subscripts(moves, 1) place ORDER BY (moves[place]).at, place);
END $$;
