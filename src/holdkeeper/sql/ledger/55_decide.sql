-- What one call does, given its hold and its budgets.

DROP TYPE IF EXISTS holdkeeper.decision CASCADE;
CREATE TYPE holdkeeper.decision AS (
    answer json,
    hold   holdkeeper.hold,   -- if it is to be stored
    change holdkeeper.change  -- if there is one to post
);

CREATE OR REPLACE FUNCTION holdkeeper.only_answer(answer json) RETURNS holdkeeper.decision
LANGUAGE sql IMMUTABLE AS $$ SELECT ROW(answer, NULL, NULL)::holdkeeper.decision $$;

-- `names` are those of its budgets, the tenant first.
CREATE OR REPLACE FUNCTION holdkeeper.decide(
    call holdkeeper.call, before holdkeeper.hold, budgets holdkeeper.budget[], names text[], at timestamptz
) RETURNS holdkeeper.decision LANGUAGE plpgsql AS $$
DECLARE
    effect holdkeeper.effect;
    after holdkeeper.hold;
    change holdkeeper.change;
    answer json;
BEGIN
    IF holdkeeper.has_receipt(call) OR holdkeeper.names_author(call) THEN
        answer := coalesce(holdkeeper.role_refusal(call), CASE
            WHEN holdkeeper.has_receipt(call) THEN holdkeeper.answer_if_repeated(call, before, budgets[1], at) END);
        IF answer IS NOT NULL THEN
            RETURN holdkeeper.only_answer(answer);
        END IF;
    END IF;
    IF (before.id IS NULL OR call.op <> 'reserve') AND holdkeeper.is_late(call.not_after) THEN
        RETURN holdkeeper.only_answer(holdkeeper.refusal('busy', NULL));
    ELSIF before.id IS NOT NULL THEN
        effect := holdkeeper.step(call, before, names, at);
    ELSIF call.op = 'reserve' THEN
        effect := holdkeeper.changed(
            holdkeeper.new_hold(call, names[2:], holdkeeper.has_prepaid(budgets), at), 'hold_reserved');
    ELSE
        RETURN holdkeeper.decide_without_hold(call, budgets[1], names, at);
    END IF;

    after := effect.hold;
    IF after.id IS NULL THEN
        RETURN holdkeeper.only_answer(holdkeeper.answer(effect.status, before, at, effect.message));
    END IF;
    after.version := coalesce(before.version + 1, 0);
    IF effect.kind IS NOT NULL THEN
        change := holdkeeper.change_of(call, effect.kind, names, before, after);
        -- An estimate needs room. A cost does not: the work is done.
        IF change.held_change > 0 OR (effect.kind = 'hold_reserved' AND call.after_work IS NOT TRUE) THEN
            answer := holdkeeper.refusal_for_room(budgets, change.held_change, before, at);
            IF answer IS NOT NULL THEN
                RETURN holdkeeper.only_answer(answer);
            END IF;
        END IF;
    END IF;
    IF holdkeeper.has_receipt(call) THEN
        PERFORM holdkeeper.save_receipt(call, names[1], at);
    END IF;
    RETURN ROW(holdkeeper.answer(effect.status, after, at), after, change)::holdkeeper.decision;
END $$;

-- A grant, an adjustment, or the withdrawal of a reserve that never applied.
CREATE OR REPLACE FUNCTION holdkeeper.decide_without_hold(
    call holdkeeper.call, own_budget holdkeeper.budget, names text[], at timestamptz
) RETURNS holdkeeper.decision LANGUAGE plpgsql AS $$
DECLARE
    decision holdkeeper.decision;
BEGIN
    IF call.op = 'withdraw' THEN
        RETURN holdkeeper.only_answer(holdkeeper.answer('ok', NULL, at));
    ELSIF call.op = 'adjust' AND call.amount < 0 AND call.terms ? 'prefixes' THEN
        decision.answer := holdkeeper.outside_room_refusal(names, call.terms -> 'prefixes');
        IF decision.answer IS NOT NULL THEN
            RETURN decision;
        END IF;
    ELSIF call.op = 'grant' THEN
        decision.answer := holdkeeper.grant_refusal(call, own_budget, at);
        IF decision.answer IS NOT NULL THEN
            RETURN decision;
        END IF;
        INSERT INTO holdkeeper.granted (tenant_id, at, day, amount)
        SELECT call.tenant, at, holdkeeper.local_day(own_budget, at), call.amount WHERE NOT own_budget.prepaid;
    END IF;
    PERFORM holdkeeper.save_receipt(call, names[1], at);
    decision.change := holdkeeper.change_of(call, CASE
        WHEN call.op = 'adjust' THEN 'spend_adjusted'
        WHEN own_budget.prepaid THEN 'credit_granted' ELSE 'cap_raised' END,
        names, NULL, NULL);
    decision.answer := holdkeeper.answer('ok', NULL, at, NULL, holdkeeper.balance_json(
        holdkeeper.with_give_back_expired(holdkeeper.with_each_cap_changed(own_budget, decision.change), at)));
    RETURN decision;
END $$;

-- NULL if each of the budgets has room, or only observes. A budget deleted since the hold began has no room.
CREATE OR REPLACE FUNCTION holdkeeper.refusal_for_room(
    budgets holdkeeper.budget[], amount numeric, hold holdkeeper.hold, at timestamptz
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    budget holdkeeper.budget;
    is_short boolean := false;
BEGIN
    FOREACH budget IN ARRAY budgets LOOP
        IF NOT budget.defined AND hold.by_hand IS NOT TRUE THEN  -- a hold inserted by hand needs no budget
            RETURN holdkeeper.unknown_tenant(budget.tenant_id);
        END IF;
        is_short := is_short OR holdkeeper.lacks_room(budget, amount);
    END LOOP;
    RETURN CASE WHEN is_short THEN holdkeeper.refuse_or_observe(budgets, amount, hold, at) END;
END $$;

-- Of the budgets that would refuse `amount`, a blocked one, or else the first with the least available. Or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.refuser(budgets holdkeeper.budget[], amount numeric) RETURNS holdkeeper.budget
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT budgets[place] FROM generate_subscripts(budgets, 1) place
            WHERE holdkeeper.is_refused_by(budgets[place], amount)
            ORDER BY (budgets[place]).mode = 'blocked' DESC, holdkeeper.available(budgets[place]), place LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.refuse_or_observe(
    budgets holdkeeper.budget[], amount numeric, hold holdkeeper.hold, at timestamptz
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    refuser CONSTANT holdkeeper.budget := holdkeeper.refuser(budgets, amount);
BEGIN
    IF refuser.tenant_id IS NOT NULL THEN
        PERFORM holdkeeper.note_refusal(refuser, amount, at);
        RETURN holdkeeper.over_budget(refuser, amount, hold, at);
    END IF;
    PERFORM holdkeeper.note_refusal(budget, amount, at) FROM unnest(budgets) budget
    WHERE holdkeeper.lacks_room(budget, amount);
    RETURN NULL;
END $$;

-- At once, so that a repeat later in the same batch finds it.
CREATE OR REPLACE FUNCTION holdkeeper.save_receipt(call holdkeeper.call, tenant text, at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.receipt (op, tenant_id, reference, hold_id, amount, note, also, metadata, at)
    VALUES (call.op, tenant, call.reference, call.hold_id, call.amount, call.note, call.also, call.metadata, at);
END $$;

-- NULL if no call of this kind has had its reference.
CREATE OR REPLACE FUNCTION holdkeeper.answer_if_repeated(
    call holdkeeper.call, hold holdkeeper.hold, own_budget holdkeeper.budget, at timestamptz
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    difference text;
BEGIN
    SELECT CASE
        WHEN hold_id IS DISTINCT FROM call.hold_id THEN format('of hold %s', hold_id)
        WHEN amount IS DISTINCT FROM call.amount
            THEN format('with amount %s, not %s', coalesce(amount::text, 'none'), coalesce(call.amount::text, 'none'))
        WHEN NOT (coalesce(also, '{}') @> coalesce(call.also, '{}')
                  AND coalesce(also, '{}') <@ coalesce(call.also, '{}')) THEN 'against other budgets'
        WHEN op = 'grant' THEN holdkeeper.terms_difference(call) END
    INTO difference FROM holdkeeper.receipt
    WHERE (reference, tenant_id, op) = (call.reference, own_budget.tenant_id, call.op);
    RETURN CASE
        WHEN NOT FOUND THEN NULL
        WHEN difference IS NULL THEN holdkeeper.answer('replayed', hold, at, NULL, holdkeeper.balance_json(own_budget))
        ELSE holdkeeper.answer(
            'conflict', hold, at,
            format('Reference %s already names another %s, %s.', to_json(call.reference), call.op, difference),
            holdkeeper.balance_json(own_budget))
    END;
END $$;

-- What a call means for budgets: the difference that it made to its hold, or else the amount that it stated.
-- This is one expression, since it is on every call's way. Its values are in the order of the type's fields.
CREATE OR REPLACE FUNCTION holdkeeper.change_of(
    call holdkeeper.call, kind text, names text[], before holdkeeper.hold, after holdkeeper.hold
) RETURNS holdkeeper.change LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(
        kind, call.op, coalesce(call.actor, 'application'), call.policy, NULL,  -- no tick
        names, after.id, after.version, after.state, CASE WHEN kind = 'hold_reserved' THEN after.expires_at END,
        coalesce(call.reference, after.idempotency_key),
        coalesce(call.amount, nullif(after.given_back - before.given_back, 0)),  -- a refund of everything states none
        holdkeeper.reserved(after) - holdkeeper.reserved(before),
        CASE WHEN call.op = 'adjust' THEN call.amount ELSE holdkeeper.net_cost(after) - holdkeeper.net_cost(before) END,
        CASE WHEN call.op = 'grant' THEN call.amount END,
        NULL  -- see undone_by()
    )::holdkeeper.change
$$;
