-- A batch from start to end: read the calls, lock their rows, decide each call in turn on copies of those rows in
-- memory, and write each table once. Only this function changes the copies.

-- Returns the calls' answers, in order. See lock_batch() for the other arguments.
CREATE OR REPLACE FUNCTION holdkeeper.apply_batch(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    asked CONSTANT holdkeeper.batch := holdkeeper.read_batch(batch);
    refusals CONSTANT json := holdkeeper.refuse_batch_early(asked);
    locked CONSTANT holdkeeper.locked_batch := CASE
        WHEN refusals IS NULL THEN holdkeeper.lock_batch(asked, lock_wait_ms, wait_for, takes_turn) END;
    at CONSTANT timestamptz := holdkeeper.clock();
    has_reference CONSTANT boolean := locked.has_reference;
    budgets holdkeeper.budget[] := locked.budgets;
    holds holdkeeper.hold[] := locked.holds;
    stored_count CONSTANT integer := cardinality(holds);  -- new holds come after these
    -- The keys of those rows, in the same order.
    budget_names text[] := '{}';
    hold_ids uuid[] := '{}';
    hold_keys text[] := '{}';  -- only if it `has_reference`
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
    IF refusals IS NOT NULL THEN
        RETURN refusals;
    END IF;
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
            decision := holdkeeper.only_answer(holdkeeper.without_hold(call));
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
            IF name IS DISTINCT FROM budget.tenant_id THEN  -- a call's only budget is at hand already
                budget := budgets[slot];
            END IF;
            IF holdkeeper.moves_credit(budget, change) THEN
                changes := holdkeeper.record_changes_so_far(changes, at);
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
