-- A batch from start to end: read the calls, lock their rows, decide each call in turn on copies of those rows in
-- memory, and write each table once. Only this function changes the copies.

-- Returns the calls' answers, in order. See the locks' file for the other arguments.
CREATE OR REPLACE FUNCTION holdkeeper.apply_batch(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    asked CONSTANT holdkeeper.batch := holdkeeper.read_batch(batch);
    calls holdkeeper.call[] := asked.calls;
    holds holdkeeper.hold[] := '{}';
    budgets holdkeeper.budget[] := '{}';
    -- The keys of those rows, in the same order.
    hold_ids uuid[] := '{}';
    hold_keys text[] := '{}';
    budget_names text[] := '{}';
    plain_names text[] := '{}';
    wanted text[] := asked.budgets;
    stored_count integer;  -- new holds come after these
    at timestamptz;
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
    place integer;
    ignored boolean;
BEGIN
    IF wait_for IS NOT NULL AND NOT holdkeeper.wait_for_budget(wait_for, lock_wait_ms) THEN
        lock_wait_ms := 0;
    END IF;
    IF asked.hold_ids <> '{}' THEN
        FOREACH hold IN ARRAY holdkeeper.lock_holds(asked.hold_ids) LOOP
            holds := array_append(holds, hold);
            hold_ids := array_append(hold_ids, hold.id);
            hold_keys := array_append(hold_keys, holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key));
            IF NOT holdkeeper.budgets_of(hold) <@ wanted COLLATE "C" AND hold.id = ANY (asked.spending_ids) THEN
                wanted := holdkeeper.merged(wanted, holdkeeper.budgets_of(hold) COLLATE "default");
            END IF;
        END LOOP;
    END IF;
    IF wanted <> '{}' THEN
        ignored := takes_turn AND holdkeeper.wait_for_turn(wanted);
        budgets := holdkeeper.lock_budgets(wanted, lock_wait_ms, NULL);
    END IF;
    IF asked.has_reference THEN
        -- A reference is taken only under its tenant's lock, so this is reliable once the budgets are locked.
        FOR slot, hold.id IN
            SELECT each.ordinality, taken.id FROM unnest(calls) WITH ORDINALITY each, LATERAL (
                SELECT id FROM holdkeeper.hold
                WHERE (idempotency_key, tenant_id) = (each.reference, each.tenant) LIMIT 1) taken
            WHERE each.op IN ('reserve', 'withdraw')
        LOOP
            calls[slot].target := hold.id;
            CONTINUE WHEN hold.id = ANY (hold_ids);
            FOREACH hold IN ARRAY holdkeeper.lock_holds(ARRAY[hold.id]) LOOP
                holds := array_append(holds, hold);
                hold_ids := array_append(hold_ids, hold.id);
                hold_keys := array_append(hold_keys, holdkeeper.reference_key(hold.tenant_id, hold.idempotency_key));
            END LOOP;
        END LOOP;
    END IF;
    at := holdkeeper.clock();
    stored_count := cardinality(holds);

    FOREACH budget IN ARRAY budgets LOOP
        budget_names := array_append(budget_names, budget.tenant_id);
        IF NOT (budget.defined AND holdkeeper.is_current(budget, at)) THEN
            budget := holdkeeper.bring_up_to_date(budget, at, budget.tenant_id = ANY (asked.budgets));
            budgets[cardinality(budget_names)] := budget;
        END IF;
        plain_names := array_append(plain_names, CASE WHEN holdkeeper.is_plain(budget) THEN budget.tenant_id ELSE '' END);
    END LOOP;

    FOREACH call IN ARRAY calls LOOP
        IF call.problem IS NOT NULL OR call.target <> ALL (hold_ids) AND call.target IS NOT NULL THEN
            answers := array_append(answers, CASE WHEN call.problem IS NULL THEN holdkeeper.without_hold(call.target)
                                                  ELSE holdkeeper.refusal('invalid_input', call.problem) END);
            CONTINUE;
        END IF;
        slot := CASE WHEN holdkeeper.names_reference(call)
                     THEN array_position(hold_keys, holdkeeper.reference_key(call.tenant, call.reference))
                     ELSE array_position(hold_ids, call.target) END;
        hold := holds[slot];
        place := array_position(plain_names, holdkeeper.only_budget(call, hold));
        IF place IS NOT NULL THEN
            decision := holdkeeper.decide(call, hold, ARRAY[budgets[place]], ARRAY[budget_names[place]], at);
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
