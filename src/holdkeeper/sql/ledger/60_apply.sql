-- The one function that moves money for callers. It takes a batch, locks its rows, applies the calls in order to
-- copies in memory, and writes each table once. Single calls are batches of one.
--
-- No statement here leaves the planner a join. A connection keeps its plans, and a join that was planned while its
-- table was small reads all of it.

-- NULL if the call is new; otherwise the status of its repeat.
CREATE OR REPLACE FUNCTION holdkeeper.repeat_status(call holdkeeper.call, tenant text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN (hold_id, amount) IS NOT DISTINCT FROM (call.hold_id, call.amount)
                    THEN 'replayed' ELSE 'conflict' END
        FROM holdkeeper.receipt WHERE (reference, tenant_id, op) = (call.reference, tenant, call.op));
END $$;

-- Writes each table once. The arguments are apply()'s variables of the same names.
CREATE OR REPLACE FUNCTION holdkeeper.save(
    changes holdkeeper.change[], budgets holdkeeper.budget[], days date[], charged numeric[],
    holds holdkeeper.hold[], hold_ids uuid[], stored_count integer, at timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF changes <> '{}' THEN
        INSERT INTO holdkeeper.audit_pending
            (at, kind, actor, role, policy, tenant_id, also, hold_id, state, amount, held_change, charge, expires_at)
        SELECT at, kind, actor, session_user, policy, tenant_id, also, hold_id, state, amount, held_change, charge,
               expires_at
        FROM unnest(changes);

        -- Written even when the totals are as they were: a caller at REPEATABLE READ must find the row changed.
        INSERT INTO holdkeeper.budget (tenant_id, cap, held, spent, first_day, end_day)
        SELECT tenant_id, cap, held, spent, first_day, end_day FROM unnest(budgets)
        ON CONFLICT (tenant_id) DO UPDATE SET (cap, held, spent, first_day, end_day) =
            (excluded.cap, excluded.held, excluded.spent, excluded.first_day, excluded.end_day);
    END IF;

    IF charged <> '{}' THEN
        INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, reference, day)
        SELECT at, tenant_id, also, trim_scale(charge), op, hold_id, reference, day
        FROM unnest(changes) WHERE charge <> 0;

        INSERT INTO holdkeeper.daily_total AS day (tenant_id, period, spent_usd)
        SELECT (budgets[slot]).tenant_id, days[slot], charged[slot]
        FROM generate_subscripts(charged, 1) slot WHERE charged[slot] <> 0
        ON CONFLICT (tenant_id, period) DO UPDATE SET spent_usd = day.spent_usd + excluded.spent_usd;
    END IF;

    IF stored_count > 0 THEN
        UPDATE holdkeeper.hold hold SET (
            estimated_usd, actual_usd, state, expires_at, reconciled_at, refunded_at, refund_reason, charged,
            given_back, settled_at, version
        ) = (
            SELECT estimated_usd, actual_usd, state, expires_at, reconciled_at, refunded_at, refund_reason, new.charged,
                   given_back, settled_at, version
            FROM unnest(ARRAY[holds[array_position(hold_ids, hold.id)]]) new)
        WHERE id = ANY (hold_ids[:stored_count]) AND version <> (holds[array_position(hold_ids, id)]).version;
    END IF;
    IF stored_count < cardinality(holds) THEN
        INSERT INTO holdkeeper.hold (
            id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
            refunded_at, refund_reason, also, charged, given_back, settled_at, ttl_seconds, first_amount, first_also,
            metadata, version, by_hand)
        SELECT id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
               refunded_at, refund_reason, also, new.charged, given_back, settled_at, ttl_seconds, first_amount,
               first_also, metadata, version, by_hand
        FROM unnest(holds[stored_count + 1:]) new;
    END IF;
    RETURN true;
END $$;

-- Returns one row for each call, in order. See the locks' file for `patience_ms`, `stuck` and the status `busy`.
CREATE OR REPLACE FUNCTION holdkeeper.apply_calls(batch json, patience_ms integer, stuck text)
RETURNS SETOF holdkeeper.result LANGUAGE plpgsql AS $$
DECLARE
    at timestamptz;
    -- For each call:
    calls holdkeeper.call[] := '{}';
    problems text[] := '{}';
    targets uuid[] := '{}';                         -- the hold that it is about, if that exists already
    -- What to lock:
    tenants text[] := '{}';                         -- with all that they count against
    granted text[] := '{}';                         -- alone
    moving_ids uuid[] := '{}';                      -- holds whose budgets are needed too
    has_reserve boolean := false;
    -- The rows in memory, with their keys beside them:
    budgets holdkeeper.budget[] := '{}';
    budget_names text[] := '{}';
    days date[] := '{}';                            -- today, for each budget
    charged numeric[] := '{}';                      -- to each budget, by this batch
    holds holdkeeper.hold[] := '{}';        -- the stored ones, then the new ones
    hold_ids uuid[] := '{}';
    stored_count integer;
    new_references text[] := '{}';
    changes holdkeeper.change[] := '{}';
    -- The call in hand:
    call holdkeeper.call;
    n integer := 0;
    slot integer;                                   -- of its hold
    new_reference text;                             -- with its tenant
    names text[];                                   -- of its budgets, the tenant first
    slots integer[];                                -- of the same
    budget_slot integer;
    budget holdkeeper.budget;
    name text;
    before holdkeeper.hold;
    after holdkeeper.hold;
    stepped record;
    status text;
    kind text;
    held_change numeric;
    charge numeric;
    ignored boolean := holdkeeper.commit_durably();
BEGIN
    -- 1. Read the calls, and note the rows that they need.
    FOR call IN SELECT * FROM json_populate_recordset(NULL::holdkeeper.call, batch) LOOP
        n := n + 1;
        problems[n] := holdkeeper.call_problem(call);
        IF problems[n] IS NULL THEN
            call.amount := holdkeeper.rounded(call.amount);
            IF call.op = 'grant' THEN
                granted := array_append(granted, call.tenant);
            ELSIF call.op IN ('reserve', 'adjust') THEN
                tenants := array_append(tenants, call.tenant);
                IF call.also IS NOT NULL THEN
                    tenants := tenants || call.also;
                END IF;
                has_reserve := has_reserve OR call.op = 'reserve';
            ELSE
                targets[n] := call.hold_id;
                IF call.op <> 'heartbeat' THEN
                    moving_ids := array_append(moving_ids, call.hold_id);
                END IF;
            END IF;
        END IF;
        calls[n] := call;
    END LOOP;

    -- 2. Lock the budgets, then the holds, and only then read the clock.
    IF tenants <> '{}' THEN
        tenants := holdkeeper.reach(tenants);
    END IF;
    IF moving_ids <> '{}' THEN
        tenants := tenants || ARRAY(
            SELECT unnest(holdkeeper.budgets_of(hold)) FROM holdkeeper.hold hold WHERE id = ANY (moving_ids));
    END IF;
    tenants := tenants || granted;
    IF tenants <> '{}' THEN
        budgets := holdkeeper.lock_budgets(tenants, patience_ms, stuck);
    END IF;
    -- Only now: whoever takes a reference holds its tenant's lock.
    IF has_reserve THEN
        FOR stepped IN
            SELECT asked.ordinality AS n, hold.id FROM unnest(calls) WITH ORDINALITY asked, LATERAL (
                SELECT id FROM holdkeeper.hold
                WHERE (idempotency_key, tenant_id) = (asked.reference, asked.tenant) LIMIT 1) hold
            WHERE asked.op = 'reserve'
        LOOP
            targets[stepped.n] := stepped.id;
        END LOOP;
    END IF;
    IF targets <> '{}' THEN
        holds := holdkeeper.lock_holds(targets, patience_ms IS NULL);
        FOREACH before IN ARRAY holds LOOP
            hold_ids := array_append(hold_ids, before.id);
        END LOOP;
    END IF;
    stored_count := cardinality(holds);

    at := holdkeeper.clock();
    FOR i IN 1 .. cardinality(budgets) LOOP
        budget := budgets[i];
        budget_names[i] := budget.tenant_id;
        days[i] := holdkeeper.local_day(budget, at);
        IF NOT holdkeeper.period_has(budget, days[i]) THEN
            budgets[i] := holdkeeper.in_period(budget, at);
        END IF;
    END LOOP;

    -- 3. Answer each call from the rows in memory. A refusal skips to the next call before anything has changed.
    <<each_call>> FOR n IN 1 .. cardinality(calls) LOOP
        call := calls[n];
        IF problems[n] IS NOT NULL THEN
            RETURN NEXT holdkeeper.refusal('invalid_input', problems[n]);
            CONTINUE;
        END IF;

        -- Find its hold.
        IF targets[n] IS NOT NULL THEN
            slot := array_position(hold_ids, targets[n]);
            IF slot IS NULL THEN
                RETURN NEXT holdkeeper.without_hold(targets[n]);
                CONTINUE;
            END IF;
        ELSIF call.op = 'reserve' THEN
            new_reference := length(call.tenant)::text || ':' || call.tenant || call.reference;
            slot := stored_count + array_position(new_references, new_reference);
        ELSE
            slot := NULL;
        END IF;
        before := holds[slot];

        -- Find its budgets. A new hold or charge follows their links as they stand under the locks.
        slots := '{}';
        IF call.op IN ('reserve', 'adjust', 'grant') THEN
            names := ARRAY[call.tenant];
            WHILE cardinality(slots) < cardinality(names) LOOP
                budget_slot := array_position(budget_names, names[cardinality(slots) + 1]);
                budget := budgets[budget_slot];
                IF budget.defined IS NOT TRUE THEN
                    name := names[cardinality(slots) + 1];
                    RETURN NEXT CASE WHEN budget_slot IS NULL THEN holdkeeper.without_budget(name)
                                     ELSE holdkeeper.unknown_tenant(name) END;
                    CONTINUE each_call;
                END IF;
                slots := array_append(slots, budget_slot);
                EXIT WHEN call.op = 'grant';
                FOREACH name IN ARRAY call.also || budget.also LOOP
                    IF name <> ALL (names) THEN
                        names := array_append(names, name);
                    END IF;
                END LOOP;
            END LOOP;
            IF slot IS NULL AND holdkeeper.count_problem(cardinality(names)) IS NOT NULL THEN
                RETURN NEXT holdkeeper.refusal('invalid_input', holdkeeper.count_problem(cardinality(names)));
                CONTINUE;
            END IF;
        ELSIF call.op <> 'heartbeat' THEN
            names := holdkeeper.budgets_of(before);
            FOREACH name IN ARRAY names LOOP
                budget_slot := array_position(budget_names, name);
                IF budget_slot IS NULL THEN
                    RETURN NEXT holdkeeper.without_budget(name);
                    CONTINUE each_call;
                END IF;
                slots := array_append(slots, budget_slot);
            END LOOP;
        END IF;

        -- Has it been applied before?
        IF call.op <> 'reserve' AND call.reference IS NOT NULL THEN
            status := holdkeeper.repeat_status(call, names[1]);
            IF status IS NOT NULL THEN
                RETURN NEXT holdkeeper.answer(status, before, at, CASE WHEN status = 'conflict' THEN format(
                    'Reference %s already names another %s.', to_json(call.reference), call.op) END,
                    holdkeeper.balance_json(budgets[slots[1]]));
                CONTINUE;
            ELSIF holdkeeper.is_late(call.not_after) THEN
                RETURN NEXT holdkeeper.refusal('busy', NULL);
                CONTINUE;
            END IF;
        END IF;

        -- Work out what it does.
        status := 'ok';
        IF slot IS NOT NULL THEN
            stepped := holdkeeper.step(call, names, at, before);
            after := stepped.hold;
            status := stepped.status;
            IF after.version = before.version THEN
                RETURN NEXT holdkeeper.answer(status, after, at, stepped.message);
                CONTINUE;
            END IF;
            kind := stepped.kind;
            held_change := holdkeeper.reserved(after) - holdkeeper.reserved(before);
            charge := holdkeeper.net_cost(after) - holdkeeper.net_cost(before);
        ELSIF call.op = 'reserve' THEN
            IF holdkeeper.is_late(call.not_after) THEN
                RETURN NEXT holdkeeper.refusal('busy', NULL);
                CONTINUE;
            END IF;
            after := holdkeeper.new_hold(call, names[2:], at);
            kind := 'hold_reserved';
            held_change := call.amount;
            charge := 0;
        ELSE
            after := NULL;
            held_change := 0;
            IF call.op = 'adjust' THEN
                kind := 'spend_adjusted';
                charge := call.amount;
            ELSIF budget.prepaid THEN
                kind := 'credit_granted';
                charge := 0;
                budgets[budget_slot].cap := budget.cap + call.amount;
            ELSE
                RETURN NEXT holdkeeper.refusal('invalid_input', format(
                    'Budget %s is not prepaid, so it takes no grant; change its cap instead.', to_json(call.tenant)));
                CONTINUE;
            END IF;
        END IF;

        -- An estimate needs room. A cost does not: the work is done.
        IF kind = 'hold_reserved' OR held_change > 0 THEN
            budget := NULL;
            FOREACH budget_slot IN ARRAY slots LOOP
                IF holdkeeper.available(budgets[budget_slot]) < least(held_change, holdkeeper.available(budget)) THEN
                    budget := budgets[budget_slot];  -- the tightest is the one to name
                END IF;
            END LOOP;
            IF budget.defined THEN
                RETURN NEXT holdkeeper.over_budget(budget, held_change, before, at);
                CONTINUE;
            END IF;
        END IF;

        -- Apply it.
        IF slot IS NOT NULL THEN
            holds[slot] := after;
        ELSIF call.op = 'reserve' THEN
            holds := array_append(holds, after);
            hold_ids := array_append(hold_ids, after.id);
            new_references := array_append(new_references, new_reference);
        END IF;
        IF kind IS NOT NULL THEN
            FOREACH budget_slot IN ARRAY slots LOOP
                budget := budgets[budget_slot];
                budget.held := budget.held + held_change;
                IF charge <> 0 THEN
                    budget.spent := budget.spent + charge;
                    charged[budget_slot] := coalesce(charged[budget_slot], 0) + charge;
                END IF;
                budgets[budget_slot] := budget;
            END LOOP;
            changes := array_append(changes, ROW(
                kind, call.op, coalesce(call.actor, 'application'), call.policy, names[1], names[2:], after.id,
                after.state, coalesce(call.reference, after.idempotency_key), coalesce(call.amount, nullif(-charge, 0)),
                held_change, charge, CASE WHEN kind = 'hold_reserved' THEN after.expires_at END,
                days[slots[1]])::holdkeeper.change);
        END IF;
        IF call.op <> 'reserve' AND call.reference IS NOT NULL THEN
            INSERT INTO holdkeeper.receipt (op, tenant_id, reference, hold_id, amount, note, at)
            VALUES (call.op, names[1], call.reference, call.hold_id, call.amount, call.note, at);
        END IF;
        RETURN NEXT holdkeeper.answer(
            status, after, at, NULL, CASE WHEN after.id IS NULL THEN holdkeeper.balance_json(budgets[slots[1]]) END);
    END LOOP;

    -- 4. Write.
    ignored := holdkeeper.save(changes, budgets, days, charged, holds, hold_ids, stored_count, at);
END $$;
