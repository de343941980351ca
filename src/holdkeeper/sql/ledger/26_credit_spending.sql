-- How a prepaid budget's credit is spent: which grants pay for a cost, and which get a give-back. Nothing here writes.
--
-- The spending order changes only when credit arrives or lapses. So a plain charge just adds to the budget's `spent`,
-- and the grants pay for it later: what they owe is `spent` less the account's `used`. Debt is what they cannot pay.
-- Each rule gives its result as moves, which 62_credit_store.sql stores.

DROP TYPE IF EXISTS holdkeeper.lot, holdkeeper.credit_change CASCADE;
-- Some live credit of one grant. Live credit can be spent by any hold: it is not used, lapsed or taken back.
CREATE TYPE holdkeeper.lot AS (
    grant_number integer,
    amount       numeric,
    priority     integer,
    expires_at   timestamptz,
    rolls_over   boolean,      -- it is the allowance's
    arrives_at   timestamptz,  -- '-infinity' unless its grant is still to be stored
    lapses_at    timestamptz   -- after any rollovers
);
CREATE TYPE holdkeeper.credit_change AS (
    account holdkeeper.credit_account,  -- its totals do not have the moves yet
    grants  holdkeeper.credit_grant[],  -- that are new, or have a new expiry
    moves   holdkeeper.credit_move[]    -- in order
);

CREATE OR REPLACE FUNCTION holdkeeper.new_move(
    kind text, grant_number integer, amount numeric, at timestamptz, expires_at timestamptz DEFAULT NULL,
    hold_id uuid DEFAULT NULL, OUT made holdkeeper.credit_move
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    made.kind := kind;
    made.grant_number := grant_number;
    made.amount := trim_scale(amount);
    made.at := at;
    made.expires_at := expires_at;
    made.hold_id := hold_id;
END $$;

-- With no `reference`, it is a renewal. It has no live credit until its first move is stored.
CREATE OR REPLACE FUNCTION holdkeeper.new_grant(
    tenant text, number integer, reference text, amount numeric, terms jsonb, at timestamptz, expires_at timestamptz,
    OUT made holdkeeper.credit_grant
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    made.tenant_id := tenant;
    made.number := number;
    made.reference := coalesce(reference, holdkeeper.allowance_prefix() || number::text);
    made.is_renewal := reference IS NULL;
    made.amount := amount;
    made.terms := CASE WHEN reference IS NOT NULL THEN terms END;
    made.category := terms ->> 'category';
    made.priority := holdkeeper.priority_in(terms);
    made.granted_at := at;
    made.expires_at := expires_at;
    made.used := 0;
    made.expired := 0;
    made.taken_back := 0;
    made.live := 0;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.has_had_credit(tenant text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM holdkeeper.credit_account
                   WHERE tenant_id = tenant AND (last_grant > 0 OR cap < 0 OR renews_at IS NOT NULL));
END $$;

-- Its row, or what that would be before the budget's first credit.
CREATE OR REPLACE FUNCTION holdkeeper.account_of(budget holdkeeper.budget, OUT account holdkeeper.credit_account)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT * INTO account FROM holdkeeper.credit_account WHERE tenant_id = budget.tenant_id;
    IF NOT FOUND THEN
        SELECT budget.tenant_id, budget.timezone, 0, 0, 0, 0
        INTO account.tenant_id, account.timezone, account.cap, account.used, account.to_take_back, account.last_grant;
    END IF;
END $$;

-- The spending order. With sorting off, no plan reads the grants that are spent.
CREATE OR REPLACE FUNCTION holdkeeper.lots_of(account holdkeeper.credit_account) RETURNS holdkeeper.lot[]
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(number, live, priority, expires_at, (is_renewal AND expires_at = account.renews_at) IS TRUE,
                   '-infinity', NULL)::holdkeeper.lot
        FROM holdkeeper.credit_grant WHERE tenant_id = account.tenant_id AND live > 0
        ORDER BY priority, expires_at, number);
END $$;

-- When `total` is taken from a list of amounts in order, how much comes from this `amount`. `running` is the sum of the
-- list up to and including it.
CREATE OR REPLACE FUNCTION holdkeeper.share_of(total numeric, amount numeric, running numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT greatest(least(amount, total - (running - amount)), 0) $$;

-- Meets the demands from the supplies, both in order. Each row has their two indexes, and how much passes between them.
CREATE OR REPLACE FUNCTION holdkeeper.allot(supplies numeric[], demands numeric[])
RETURNS TABLE (supply integer, demand integer, amount numeric) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    supply := 1;
    demand := 1;
    WHILE supply <= cardinality(supplies) AND demand <= cardinality(demands) LOOP
        amount := least(supplies[supply], demands[demand]);
        IF amount > 0 THEN
            RETURN NEXT;
        END IF;
        supplies[supply] := supplies[supply] - amount;
        demands[demand] := demands[demand] - amount;
        IF supplies[supply] = 0 THEN
            supply := supply + 1;
        ELSE
            demand := demand + 1;
        END IF;
    END LOOP;
END $$;

-- Pays what is owed from these lots, which are in spending order, followed by those of renewals still to be stored.
-- Costs come first, from the front. Negative grants then take from the back of the stored ones, and then from each
-- renewal in turn. Returns the lots with what is left of them.
CREATE OR REPLACE FUNCTION holdkeeper.pay(
    INOUT lots holdkeeper.lot[], cost numeric, to_take_back numeric, at timestamptz, OUT moves holdkeeper.credit_move[]
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    WITH costs AS (
        SELECT *, holdkeeper.share_of(cost, amount, sum(amount) OVER (ORDER BY ordinality)) AS used
        FROM unnest(lots) WITH ORDINALITY
    ), paid AS (
        SELECT *, holdkeeper.share_of(
            to_take_back, amount - used, sum(amount - used) OVER (ORDER BY arrives_at, ordinality DESC)) AS taken
        FROM costs
    )
    SELECT ARRAY(SELECT ROW(grant_number, amount - used - taken, priority, expires_at, rolls_over, arrives_at,
                            lapses_at)::holdkeeper.lot
                 FROM paid ORDER BY ordinality),
           ARRAY(SELECT holdkeeper.new_move('used', grant_number, used, greatest(at, arrives_at), expires_at)
                 FROM paid WHERE used > 0 ORDER BY ordinality)
           || ARRAY(SELECT holdkeeper.new_move('taken_back', grant_number, taken, greatest(at, arrives_at))
                    FROM paid WHERE taken > 0 ORDER BY ordinality DESC)
    INTO lots, moves;
END $$;

-- When give-backs have brought `spent` below what the grants have paid, the latest draws are undone. What returns to
-- credit that has lapsed or rolled over since its draw expires. What is beyond all draws is a surplus, which goes to
-- grant 0; see save_moves().
CREATE OR REPLACE FUNCTION holdkeeper.give_back_moves(account holdkeeper.credit_account, spent numeric, at timestamptz)
RETURNS SETOF holdkeeper.credit_move LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    used numeric := account.used;
    draw holdkeeper.credit_draw;
    amount numeric;
BEGIN
    FOR draw IN SELECT * FROM holdkeeper.credit_draw WHERE tenant_id = account.tenant_id ORDER BY used_before DESC LOOP
        EXIT WHEN used <= spent;
        amount := used - greatest(draw.used_before, spent);
        used := used - amount;
        RETURN NEXT holdkeeper.new_move('used', draw.grant_number, -amount, at);
        IF at >= least(draw.expires_at, (SELECT expires_at FROM holdkeeper.credit_grant
                                         WHERE (tenant_id, number) = (draw.tenant_id, draw.grant_number))) THEN
            RETURN NEXT holdkeeper.new_move('expired', draw.grant_number, amount, at);
        END IF;
    END LOOP;
    IF used > spent THEN
        RETURN NEXT holdkeeper.new_move('used', 0, spent - used, at);
    END IF;
END $$;

-- A hold pays `cost` from the credit that it keeps, in the order kept. Of the rest, it goes on keeping as much as it
-- still reserves, and the excess expires.
CREATE OR REPLACE FUNCTION holdkeeper.moves_of_hold(
    tenant text, for_hold uuid, cost numeric, reserved numeric, at timestamptz
) RETURNS SETOF holdkeeper.credit_move LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT made.*
    FROM (SELECT *, sum(amount) OVER (ORDER BY id) AS running FROM holdkeeper.kept_credit
          WHERE (tenant_id, hold_id) = (tenant, for_hold)) kept,
         LATERAL (VALUES ('used', holdkeeper.share_of(cost, kept.amount, running)),
                         ('expired', kept.amount - holdkeeper.share_of(cost + reserved, kept.amount, running))
         ) part(kind, amount),
         holdkeeper.new_move(part.kind, kept.grant_number, part.amount, at, kept.lapsed_at, for_hold) made
    WHERE part.amount > 0 ORDER BY part.kind DESC, kept.id;
END $$;

-- What a move adds to its budget's cap.
CREATE OR REPLACE FUNCTION holdkeeper.cap_change_of(kind text, amount numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN kind IN ('granted', 'renewed') THEN amount WHEN kind IN ('debited', 'expired') THEN -amount
                ELSE 0 END
$$;

-- What these moves add to the figures of each grant. A move with a hold is of credit that is kept, and so not live.
CREATE OR REPLACE FUNCTION holdkeeper.totals_by_grant(moves holdkeeper.credit_move[])
RETURNS TABLE (number integer, used numeric, expired numeric, taken_back numeric, live numeric)
LANGUAGE sql IMMUTABLE AS $$
    SELECT grant_number, sum(CASE WHEN kind = 'used' THEN amount ELSE 0 END),
           sum(CASE WHEN kind = 'expired' THEN amount ELSE 0 END),
           sum(CASE WHEN kind = 'taken_back' THEN amount ELSE 0 END),
           sum(CASE WHEN kind IN ('granted', 'renewed') THEN amount
                    WHEN kind = 'kept' OR (kind <> 'ended' AND hold_id IS NULL) THEN -amount ELSE 0 END)
    FROM unnest(moves) WHERE grant_number IS NOT NULL GROUP BY grant_number
$$;
