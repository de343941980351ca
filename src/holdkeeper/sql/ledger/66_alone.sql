-- The short way for a batch of one. It takes the steps of apply_batch() by the same rules, without its bookkeeping.

-- False if it has a new period, a new default or kept credit, which the short way leaves to apply_batch().
CREATE OR REPLACE FUNCTION holdkeeper.needs_no_upkeep(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT holdkeeper.is_current(budget, at) AND NOT budget.has_kept_credit $$;

-- The short way is for a plain reserve, progress, settle or release. Anything else, such as bad input, a repeated
-- reserve, a locked row or a give-back, leaves it with nothing changed, and goes to apply_batch().
CREATE OR REPLACE FUNCTION holdkeeper.apply_alone(batch json, lock_wait_ms integer, takes_turn boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    call holdkeeper.call := json_populate_record(NULL::holdkeeper.call, batch -> 0);
    is_reserve CONSTANT boolean := call.op = 'reserve';
    names text[];
    may_refuse boolean;
    has_queued boolean;
    budgets holdkeeper.budget[];
    budget holdkeeper.budget;
    before holdkeeper.hold;
    own holdkeeper.own_budgets;
    decision holdkeeper.decision;
    at timestamptz;
    ignored boolean;
BEGIN
    <<short_way>> BEGIN
        EXIT short_way WHEN holdkeeper.call_problem(call) IS NOT NULL;
        call.amount := holdkeeper.rounded(call.amount);
        IF is_reserve THEN
            SELECT call.tenant || also || call.also, holdkeeper.is_refused_by(stored, call.amount)
            INTO names, may_refuse FROM holdkeeper.budget stored
            -- With outdated links it would join the wrong queues.
            WHERE tenant_id = call.tenant AND defined AND holdkeeper.has_current_settings(stored);
        ELSIF call.op IN ('settle', 'progress', 'release') THEN
            SELECT * INTO before FROM holdkeeper.hold WHERE id = call.hold_id FOR NO KEY UPDATE SKIP LOCKED;
            names := holdkeeper.budgets_of(before);
        END IF;
        EXIT short_way WHEN NOT FOUND;

        IF cardinality(names) = 1 THEN
            has_queued := takes_turn AND NOT holdkeeper.skips_queue(names[1]) AND holdkeeper.wait_for_turn(names);
            SELECT ARRAY[stored] INTO budgets FROM holdkeeper.budget stored WHERE tenant_id = names[1]
            FOR NO KEY UPDATE SKIP LOCKED;
            at := holdkeeper.clock();
            budget := budgets[1];
            EXIT short_way WHEN (holdkeeper.is_plain(budget) AND holdkeeper.needs_no_upkeep(budget, at)) IS NOT TRUE;
        ELSE
            IF is_reserve THEN
                names := holdkeeper.merged(names[:1], holdkeeper.with_links(holdkeeper.merged('{}', names[2:])));
                decision.answer := CASE WHEN may_refuse THEN holdkeeper.refuse_early(ARRAY[call], names) END;
                IF decision.answer IS NOT NULL THEN
                    RETURN decision.answer;
                END IF;
            END IF;
            has_queued := takes_turn AND holdkeeper.wait_for_turn(names);
            budgets := holdkeeper.lock_free_budgets(names);
            at := holdkeeper.clock();
            names := '{}';
            FOREACH budget IN ARRAY budgets LOOP
                EXIT short_way WHEN NOT holdkeeper.needs_no_upkeep(budget, at);
                names := array_append(names, budget.tenant_id);
            END LOOP;
            own := holdkeeper.budgets_for(call, before, budgets, names);
            EXIT short_way WHEN own.refusal IS NOT NULL OR call.after_work;  -- an unknown name may have a default now
            names := own.names;
            budgets := own.budgets;
        END IF;

        IF is_reserve THEN
            PERFORM FROM holdkeeper.hold WHERE (idempotency_key, tenant_id) = (call.reference, call.tenant);
            EXIT short_way WHEN FOUND;
        END IF;
        decision := holdkeeper.decide(call, before, budgets, names, at);
        EXIT short_way WHEN (decision.change).charge < 0;
        ignored := (decision.hold).id IS NULL OR holdkeeper.save_alone(decision.hold, decision.change, budgets, at);
        RETURN json_build_array(decision.answer);
    END;
    -- Once it has a turn or a budget, it must not queue: the batch at the front could be waiting for that.
    RETURN holdkeeper.apply_batch(batch, lock_wait_ms, NULL, takes_turn AND has_queued IS NOT TRUE AND budgets IS NULL);
END $$;

-- Returns the calls' answers, in order.
CREATE OR REPLACE FUNCTION holdkeeper.apply_calls(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE sql AS $$
    SELECT CASE WHEN wait_for IS NULL AND json_array_length(batch) = 1
                THEN holdkeeper.apply_alone(batch, lock_wait_ms, takes_turn)
                ELSE holdkeeper.apply_batch(batch, lock_wait_ms, wait_for, takes_turn) END
$$;
