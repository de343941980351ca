-- A batch from start to end: read the calls, lock their rows, decide each call in turn on copies of those rows in
-- memory, and write each table once. Only this function changes the copies.

-- Returns the calls' answers, in order. See the locks' file for the other arguments.
CREATE OR REPLACE FUNCTION holdkeeper.apply_batch(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    asked holdkeeper.batch := holdkeeper.read_batch(batch);
    -- Budgets are locked first, then holds, and only then is the clock read.
    ignored boolean := takes_turn AND asked.budgets <> '{}' AND holdkeeper.wait_for_turn(asked.budgets);
    budgets holdkeeper.budget[] := CASE WHEN asked.budgets = '{}' THEN '{}'
                                        ELSE holdkeeper.lock_budgets(asked.budgets, lock_wait_ms, wait_for) END;
    targeted holdkeeper.batch := holdkeeper.find_references(asked);
    holds holdkeeper.hold[] := CASE WHEN targeted.hold_ids = '{}' THEN '{}'
                                    ELSE holdkeeper.lock_holds(targeted.hold_ids) END;
    at CONSTANT timestamptz := holdkeeper.clock();
    stored_count CONSTANT integer := cardinality(holds);  -- new holds come after these
    -- The keys of those rows, in the same order.
    budget_names text[] := '{}';
    hold_ids uuid[] := '{}';
    hold_keys text[] := '{}';
    changes holdkeeper.change[] := '{}';
    answers json[] := '{}';
    call holdkeeper.call;
    budget holdkeeper.budget;
    hold holdkeeper.hold;
    change holdkeeper.change;
    own holdkeeper.own_budgets;
    decision holdkeeper.decision;
    name text;
    slot integer;
BEGIN
    FOREACH budget IN ARRAY budgets LOOP
        budget_names := array_append(budget_names, budget.tenant_id);
        IF NOT (budget.defined AND holdkeeper.is_current(budget, at)) THEN
            budgets[cardinality(budget_names)] := holdkeeper.bring_up_to_date(
                budget, at, budget.tenant_id = ANY (asked.used));
        END IF;
    END LOOP;
    FOREACH hold IN ARRAY holds LOOP
        hold_ids := array_append(hold_ids, hold.id);
        hold_keys := array_append(hold_keys, holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key));
    END LOOP;

    FOREACH call IN ARRAY targeted.calls LOOP
        IF call.problem IS NOT NULL THEN
            answers := array_append(answers, holdkeeper.refusal('invalid_input', call.problem));
            CONTINUE;
        ELSIF call.target IS NOT NULL AND call.target <> ALL (hold_ids) THEN
            answers := array_append(answers, holdkeeper.without_hold(call.target));
            CONTINUE;
        END IF;
        slot := CASE WHEN holdkeeper.names_reference(call)
                     THEN array_position(hold_keys, holdkeeper.reference_key(call.tenant, call.reference))
                     ELSE array_position(hold_ids, call.target) END;
        own := holdkeeper.budgets_for(call, holds[slot], budgets, budget_names);
        IF own.refusal IS NOT NULL THEN
            answers := array_append(answers, own.refusal);
            CONTINUE;
        END IF;

        decision := holdkeeper.decide(call, holds[slot], own.budgets, own.names, at);
        answers := array_append(answers, decision.answer);
        hold := decision.hold;
        IF hold.id IS NOT NULL THEN
            slot := coalesce(slot, cardinality(holds) + 1);
            holds[slot] := hold;
            hold_ids[slot] := hold.id;
            hold_keys[slot] := holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key);
        END IF;
        change := decision.change;
        CONTINUE WHEN change.kind IS NULL;
        IF change.charge < 0 AND change.hold_id IS NOT NULL THEN
            change.undone := holdkeeper.undone_by(change, changes, at);
        END IF;
        changes := array_append(changes, change);
        FOREACH name IN ARRAY change.budgets LOOP
            slot := array_position(budget_names, name);
            IF holdkeeper.moves_credit(budgets[slot], change) THEN
                changes := holdkeeper.recorded(changes, at);
                budgets[slot] := holdkeeper.posted_to_credit(budgets[slot], change, call, hold, at);
            ELSE
                budgets[slot] := holdkeeper.posted(budgets[slot], change, at);
            END IF;
        END LOOP;
    END LOOP;

    IF changes <> '{}' THEN
        ignored := holdkeeper.save_changes(changes, budgets, budget_names, at);
    END IF;
    ignored := holdkeeper.save_holds(holds, hold_ids, stored_count);
    RETURN to_json(answers);
END $$;

-- The first `stored_count` are in the table already, and are written if their versions have changed.
CREATE OR REPLACE FUNCTION holdkeeper.save_holds(holds holdkeeper.hold[], hold_ids uuid[], stored_count integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF stored_count > 0 THEN
        UPDATE holdkeeper.hold SET (
            idempotency_key, estimated_usd, actual_usd, state, expires_at, reconciled_at, refunded_at, refund_reason,
            charged, given_back, settled_at, version, is_unused
        ) = (
            SELECT idempotency_key, estimated_usd, actual_usd, state, expires_at, reconciled_at, refunded_at,
                   refund_reason, charged, given_back, settled_at, version, is_unused
            FROM unnest(ARRAY[holds[array_position(hold_ids, hold.id)]]))
        WHERE id = ANY (hold_ids[:stored_count]) AND version <> (holds[array_position(hold_ids, id)]).version;
    END IF;
    IF stored_count < cardinality(holds) THEN
        INSERT INTO holdkeeper.hold (
            id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
            refunded_at, refund_reason, also, charged, given_back, settled_at, ttl_seconds, first_amount, first_also,
            metadata, version, by_hand, is_unused, is_on_credit)
        SELECT id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
               refunded_at, refund_reason, also, charged, given_back, settled_at, ttl_seconds, first_amount, first_also,
               metadata, version, by_hand, is_unused, is_on_credit
        FROM unnest(holds[stored_count + 1:]);
    END IF;
    RETURN true;
END $$;
