-- A batch from start to end: read the calls, lock their rows, decide each call in turn on copies of those rows in
-- memory, and write each table once. Only this function changes the copies.

-- Returns the calls' answers, in order. See the locks' file for the other arguments.
CREATE OR REPLACE FUNCTION holdkeeper.apply_batch(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    locked CONSTANT holdkeeper.locked_batch := holdkeeper.lock_batch(
        holdkeeper.read_batch(batch), lock_wait_ms, wait_for, takes_turn);
    at CONSTANT timestamptz := holdkeeper.clock();
    has_reference CONSTANT boolean := locked.has_reference;
    budgets holdkeeper.budget[] := locked.budgets;
    holds holdkeeper.hold[] := locked.holds;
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
    ignored boolean;
BEGIN
    FOREACH budget IN ARRAY budgets LOOP
        budget_names := array_append(budget_names, budget.tenant_id);
        IF NOT (budget.defined AND holdkeeper.is_current(budget, at)) THEN
            budgets[cardinality(budget_names)] := holdkeeper.bring_up_to_date(
                budget, at, budget.tenant_id = ANY (locked.used));
        END IF;
    END LOOP;
    FOREACH hold IN ARRAY holds LOOP
        hold_ids := array_append(hold_ids, hold.id);
        IF has_reference THEN
            hold_keys := array_append(hold_keys, holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key));
        END IF;
    END LOOP;

    FOREACH call IN ARRAY locked.calls LOOP
        slot := CASE WHEN holdkeeper.names_reference(call)
                     THEN array_position(hold_keys, holdkeeper.reference_key(call.tenant, call.reference))
                     ELSE array_position(hold_ids, call.target) END;
        hold := holds[slot];
        budget := budgets[array_position(budget_names, holdkeeper.only_budget(call, hold))];
        IF call.problem IS NOT NULL THEN
            decision := holdkeeper.only_answer(holdkeeper.refusal('invalid_input', call.problem));
        ELSIF slot IS NULL AND call.target IS NOT NULL AND call.target <> ALL (hold_ids) THEN
            decision := holdkeeper.only_answer(holdkeeper.without_hold(call.target));
        ELSIF holdkeeper.is_plain(budget) THEN
            decision := holdkeeper.decide(call, hold, ARRAY[budget], ARRAY[budget.tenant_id], at);
        ELSE
            own := holdkeeper.budgets_for(call, hold, budgets, budget_names);
            decision := CASE WHEN own.refusal IS NULL THEN holdkeeper.decide(call, hold, own.budgets, own.names, at)
                             ELSE holdkeeper.only_answer(own.refusal) END;
        END IF;
        answers := array_append(answers, decision.answer);
        hold := decision.hold;
        IF hold.id IS NOT NULL THEN
            slot := coalesce(slot, cardinality(holds) + 1);
            holds[slot] := hold;
            hold_ids[slot] := hold.id;
            IF has_reference THEN
                hold_keys[slot] := holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key);
            END IF;
        END IF;
        change := decision.change;
        CONTINUE WHEN change.kind IS NULL;
        IF change.charge < 0 AND change.hold_id IS NOT NULL THEN
            change.undone := holdkeeper.undone_by(change, changes, at);
        END IF;
        changes := array_append(changes, change);
        FOREACH name IN ARRAY change.budgets LOOP
            slot := array_position(budget_names, name);
            IF name IS DISTINCT FROM budget.tenant_id THEN
                budget := budgets[slot];
            END IF;
            IF holdkeeper.moves_credit(budget, change) THEN
                changes := holdkeeper.recorded(changes, at);
                budgets[slot] := holdkeeper.posted_to_credit(budget, change, call, hold, at);
            ELSE
                budgets[slot] := holdkeeper.posted(budget, change, at);
            END IF;
        END LOOP;
    END LOOP;

    IF changes <> '{}' THEN
        ignored := holdkeeper.save_changes(changes, budgets, budget_names, at);
    END IF;
    ignored := holdkeeper.save_holds(holds, stored_count);
    RETURN to_json(answers);
END $$;

-- The first `stored_count` are in the table already, and are written if their versions have changed.
CREATE OR REPLACE FUNCTION holdkeeper.save_holds(holds holdkeeper.hold[], stored_count integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF stored_count > 0 THEN
        UPDATE holdkeeper.hold SET
            idempotency_key = new.idempotency_key, estimated_usd = new.estimated_usd, actual_usd = new.actual_usd,
            state = new.state, expires_at = new.expires_at, reconciled_at = new.reconciled_at,
            refunded_at = new.refunded_at, refund_reason = new.refund_reason, charged = new.charged,
            given_back = new.given_back, settled_at = new.settled_at, version = new.version, is_unused = new.is_unused
        FROM unnest(holds[:stored_count]) new
        -- With a plain `=`, the planner could choose to read every hold.
        WHERE hold.id = ANY (ARRAY[new.id]) AND hold.version <> new.version;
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
