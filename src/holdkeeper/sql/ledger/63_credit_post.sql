-- The changes that move a prepaid budget's credit at once: a grant, a give-back, and any change of a hold that keeps
-- credit. The budget must be locked and caught up.

CREATE OR REPLACE FUNCTION holdkeeper.has_any_prepaid(budgets holdkeeper.budget[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    budget holdkeeper.budget;
BEGIN
    FOREACH budget IN ARRAY budgets LOOP
        EXIT WHEN budget.prepaid;
    END LOOP;
    RETURN budget.prepaid;
END $$;

-- The same as an expression that is inlined, so that a reserve on one budget calls no function.
CREATE OR REPLACE FUNCTION holdkeeper.has_prepaid(budgets holdkeeper.budget[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN cardinality(budgets) = 1 THEN (budgets[1]).prepaid ELSE holdkeeper.has_any_prepaid(budgets) END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.keeps_credit(tenant text, for_hold uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM holdkeeper.kept_credit WHERE (tenant_id, hold_id) = (tenant, for_hold));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.moves_credit(budget holdkeeper.budget, change holdkeeper.change) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT budget.prepaid AND (
        change.charge < 0 OR change.cap_change IS NOT NULL
        OR (budget.has_kept_credit AND holdkeeper.keeps_credit(budget.tenant_id, change.hold_id)))
$$;

-- Writes the records of a batch's changes so far, which must come before those of the moves that they cause.
-- It clears their kinds, so that save_changes() does not write them again. A grant's only record is that of its move.
CREATE OR REPLACE FUNCTION holdkeeper.record_changes_so_far(INOUT changes holdkeeper.change[], at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    ignored boolean;
BEGIN
    FOR place IN 1 .. cardinality(changes) LOOP
        CONTINUE WHEN (changes[place]).kind IS NULL;
        ignored := (changes[place]).kind = 'credit_granted' OR holdkeeper.record_change(changes[place], at);
        changes[place].kind := NULL;
    END LOOP;
END $$;

-- Stores some moves that make no grant.
CREATE OR REPLACE FUNCTION holdkeeper.with_moves_saved(
    INOUT budget holdkeeper.budget, moves holdkeeper.credit_move[], at timestamptz
) LANGUAGE plpgsql AS $$
BEGIN
    IF moves <> '{}' THEN
        budget := holdkeeper.save_credit(budget, ROW(holdkeeper.account_of(budget), NULL, moves), at);
    END IF;
END $$;

-- Brings the grants into line with `spent` and the negative grants: they get their give-backs, and pay what they owe.
CREATE OR REPLACE FUNCTION holdkeeper.paid_up(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    account CONSTANT holdkeeper.credit_account := holdkeeper.account_of(budget);
    owed CONSTANT numeric := greatest(budget.spent - account.used, 0);
BEGIN
    IF budget.spent < account.used THEN
        budget := holdkeeper.with_moves_saved(
            budget, ARRAY(SELECT back FROM holdkeeper.give_back_moves(account, budget.spent, at) back), at);
    END IF;
    IF owed > 0 OR account.to_take_back > 0 THEN
        budget := holdkeeper.with_moves_saved(
            budget, (holdkeeper.pay(holdkeeper.lots_of(account), owed, account.to_take_back, at)).moves, at);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.grant_change(
    account holdkeeper.credit_account, call holdkeeper.call, at timestamptz
) RETURNS holdkeeper.credit_change LANGUAGE plpgsql STABLE AS $$
DECLARE
    made holdkeeper.credit_grant;
    first_move holdkeeper.credit_move;
BEGIN
    IF call.amount < 0 THEN
        first_move := holdkeeper.new_move('debited', NULL, -call.amount, at);
        first_move.reference := call.reference;
        RETURN ROW(account, NULL, ARRAY[first_move])::holdkeeper.credit_change;
    END IF;
    account.last_grant := account.last_grant + 1;
    made := holdkeeper.new_grant(account.tenant_id, account.last_grant, call.reference, call.amount,
                                 holdkeeper.grant_terms(call.terms), at, holdkeeper.expiry_in(call.terms, at));
    first_move := holdkeeper.new_move('granted', made.number, made.amount, at, made.expires_at);
    RETURN ROW(account, ARRAY[made], ARRAY[first_move])::holdkeeper.credit_change;
END $$;

-- As posted(), for a change that moves credit. `hold` is as the change leaves it; NULL counts as closed.
CREATE OR REPLACE FUNCTION holdkeeper.posted_to_credit(
    INOUT budget holdkeeper.budget, change holdkeeper.change, call holdkeeper.call, hold holdkeeper.hold, at timestamptz
) LANGUAGE plpgsql AS $$
BEGIN
    IF change.charge > 0 OR call.op = 'grant' THEN
        budget := holdkeeper.paid_up(budget, at);  -- for the costs that came before it
    END IF;
    budget.held := holdkeeper.held_after(budget, change);
    budget.spent := budget.spent + coalesce(change.charge, 0);

    IF call.op = 'grant' THEN
        call.amount := change.cap_change;  -- which is rounded
        budget := holdkeeper.save_credit(
            budget, holdkeeper.grant_change(holdkeeper.account_of(budget), call, at), at, call.actor);
        budget := holdkeeper.paid_up(budget, at);
        PERFORM holdkeeper.forget_refusals(budget.tenant_id) WHERE call.amount > 0;
    ELSIF budget.spent < (holdkeeper.account_of(budget)).used THEN
        budget := holdkeeper.paid_up(budget, at);
    END IF;
    IF budget.has_kept_credit THEN
        budget := holdkeeper.with_moves_saved(budget, ARRAY(SELECT kept FROM holdkeeper.moves_of_hold(
            budget.tenant_id, change.hold_id, greatest(change.charge, 0), holdkeeper.reserved(hold), at) kept), at);
    END IF;
    IF budget.warn_from IS NOT NULL THEN
        budget := holdkeeper.warned(budget, at);
    END IF;
END $$;

-- The budget as a negative adjustment will leave it, for the call's answer. `budget` has the new `spent`.
CREATE OR REPLACE FUNCTION holdkeeper.with_give_back_expired(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF budget.prepaid THEN
        budget.cap := budget.cap - (
            SELECT coalesce(sum(amount), 0)
            FROM holdkeeper.give_back_moves(holdkeeper.account_of(budget), budget.spent, at) WHERE kind = 'expired');
    END IF;
END $$;

-- The rest of an expiry that has lowered `held` on some prepaid budget. Its hold is still open in the table.
CREATE OR REPLACE FUNCTION holdkeeper.post_expiry_to_credit(change holdkeeper.change, expired_at timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    at CONSTANT timestamptz := holdkeeper.clock();  -- now that the budgets are locked
    budgets holdkeeper.budget[] := '{}';
    budget holdkeeper.budget;
BEGIN
    FOR budget IN SELECT * FROM holdkeeper.budget stored WHERE tenant_id = ANY (change.budgets) AND prepaid LOOP
        budget.held := budget.held - change.held_change;  -- as it was when any credit lapsed
        budgets := array_append(budgets, CASE WHEN holdkeeper.is_current(budget, at) THEN budget
                                              ELSE holdkeeper.bring_up_to_date(budget, at, false) END);
    END LOOP;
    PERFORM holdkeeper.record_change(change, expired_at);
    change.charge := 0;
    PERFORM holdkeeper.posted_to_credit(keeping, change, NULL, NULL, at)
    FROM unnest(budgets) keeping WHERE holdkeeper.moves_credit(keeping, change);
    RETURN true;
END $$;
