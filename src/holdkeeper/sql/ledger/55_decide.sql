-- What one call does, given its hold and its budgets.

-- `hold` is set if that is to be stored, and `change` if there is one to post.
CREATE OR REPLACE FUNCTION holdkeeper.decide(
    call holdkeeper.call, before holdkeeper.hold, budgets holdkeeper.budget[], names text[], at timestamptz,
    OUT answer json, OUT hold holdkeeper.hold, OUT change holdkeeper.change
) LANGUAGE plpgsql AS $$
DECLARE
    effect holdkeeper.effect;
    after holdkeeper.hold;
    short holdkeeper.budget;
    balance jsonb;
BEGIN
    IF holdkeeper.has_receipt(call) THEN
        answer := holdkeeper.answer_if_repeated(call, before, budgets[1], at);
        IF answer IS NOT NULL THEN
            RETURN;
        END IF;
    END IF;
    IF (before.id IS NULL OR call.op <> 'reserve') AND holdkeeper.is_late(call.not_after) THEN
        answer := holdkeeper.refusal('busy', NULL);
        RETURN;
    END IF;

    IF before.id IS NOT NULL THEN
        effect := holdkeeper.step(call, before, names, at);
    ELSIF call.op = 'reserve' THEN
        effect := holdkeeper.changed(holdkeeper.new_hold(call, names[2:], at), 'hold_reserved');
    ELSE
        effect := holdkeeper.effect_without_hold(call, budgets[1]);
    END IF;
    after := effect.hold;

    IF effect.kind IS NOT NULL THEN
        change := holdkeeper.change_of(call, effect.kind, before, after);
        -- An estimate needs room. A cost does not: the work is done.
        IF effect.kind = 'hold_reserved' OR change.held_change > 0 THEN
            short := holdkeeper.without_room(budgets, change.held_change);
            IF short.tenant_id IS NOT NULL THEN
                answer := holdkeeper.over_budget(short, change.held_change, before, at);
                change := NULL;
                RETURN;
            END IF;
        ELSIF after.id IS NULL THEN
            change.budgets := names;
            balance := holdkeeper.balance_json(holdkeeper.posted(budgets[1], change));
        END IF;
    END IF;

    IF holdkeeper.has_receipt(call) AND effect.status = 'ok' THEN
        -- At once, so that a repeat later in the same batch finds it.
        INSERT INTO holdkeeper.receipt (op, tenant_id, reference, hold_id, amount, note, at)
        VALUES (call.op, names[1], call.reference, call.hold_id, call.amount, call.note, at);
    END IF;
    IF after.version IS DISTINCT FROM before.version THEN
        hold := after;
    END IF;
    answer := holdkeeper.answer(effect.status, after, at, effect.message, balance);
END $$;

-- NULL if no call of this kind has had its reference.
CREATE OR REPLACE FUNCTION holdkeeper.answer_if_repeated(
    call holdkeeper.call, hold holdkeeper.hold, own_budget holdkeeper.budget, at timestamptz
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    is_same CONSTANT boolean := (
        SELECT (hold_id, amount) IS NOT DISTINCT FROM (call.hold_id, call.amount) FROM holdkeeper.receipt
        WHERE (reference, tenant_id, op) = (call.reference, own_budget.tenant_id, call.op));
BEGIN
    RETURN CASE is_same
        WHEN true THEN holdkeeper.answer('replayed', hold, at, NULL, holdkeeper.balance_json(own_budget))
        WHEN false THEN holdkeeper.answer(
            'conflict', hold, at, format('Reference %s already names another %s.', to_json(call.reference), call.op),
            holdkeeper.balance_json(own_budget))
    END;
END $$;

-- Of a grant, an adjustment, or the withdrawal of a reserve that never applied.
CREATE OR REPLACE FUNCTION holdkeeper.effect_without_hold(
    call holdkeeper.call, budget holdkeeper.budget, OUT effect holdkeeper.effect
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF call.op = 'grant' AND NOT budget.prepaid THEN
        effect.status := 'invalid_input';
        effect.message := format(
            'Budget %s is not prepaid, so it takes no grant; change its cap instead.', to_json(call.tenant));
    ELSE
        effect.status := 'ok';
        effect.kind := CASE call.op WHEN 'grant' THEN 'credit_granted' WHEN 'adjust' THEN 'spend_adjusted' END;
    END IF;
END $$;

-- What a call means for budgets: the difference that it made to its hold, or else the amount that it stated.
CREATE OR REPLACE FUNCTION holdkeeper.change_of(
    call holdkeeper.call, kind text, before holdkeeper.hold, after holdkeeper.hold, OUT change holdkeeper.change
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    change.kind := kind;
    change.op := call.op;
    change.actor := coalesce(call.actor, 'application');
    change.policy := call.policy;
    change.budgets := holdkeeper.budgets_of(after);
    change.hold_id := after.id;
    change.hold_version := after.version;
    change.state := after.state;
    change.expires_at := CASE WHEN kind = 'hold_reserved' THEN after.expires_at END;
    change.reference := coalesce(call.reference, after.idempotency_key);
    change.held_change := holdkeeper.reserved(after) - holdkeeper.reserved(before);
    change.charge := CASE WHEN call.op = 'adjust' THEN call.amount
                          ELSE holdkeeper.net_cost(after) - holdkeeper.net_cost(before) END;
    change.cap_change := CASE WHEN call.op = 'grant' THEN call.amount END;
    change.amount := coalesce(call.amount, nullif(-change.charge, 0));  -- a refund of everything states none
END $$;
