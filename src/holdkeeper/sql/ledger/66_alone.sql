-- The short way for a batch of one. It takes the steps of apply_batch() by the same rules, without its bookkeeping.

-- False if it has a new period, a new default or kept credit, which the short way leaves to apply_batch().
CREATE OR REPLACE FUNCTION holdkeeper.needs_no_upkeep(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT holdkeeper.is_current(budget, at) AND NOT budget.has_kept_credit $$;

-- Answers a plain reserve, progress, settle or release. For anything else, such as bad input, a repeated
-- reserve, a locked row or a give-back, it returns NULL with nothing changed.
CREATE OR REPLACE FUNCTION holdkeeper.apply_alone(call holdkeeper.call, takes_turn boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    is_reserve CONSTANT boolean := call.op = 'reserve';
    names text[];
    is_short boolean;
    budgets holdkeeper.budget[];
    budget holdkeeper.budget;
    before holdkeeper.hold;
    own holdkeeper.own_budgets;
    decision holdkeeper.decision;
    at timestamptz;
    ignored boolean;
BEGIN
    IF holdkeeper.call_problem(call) IS NOT NULL THEN
        RETURN NULL;
    END IF;
    call.amount := holdkeeper.rounded(call.amount);
    IF is_reserve THEN
        SELECT call.tenant || also || call.also, holdkeeper.is_refused_by(stored, call.amount)
        INTO names, is_short FROM holdkeeper.budget stored
        -- With outdated links it would take too few turns, and then the rest out of order.
        WHERE tenant_id = call.tenant AND defined AND holdkeeper.has_current_settings(stored);
    ELSIF call.op IN ('settle', 'progress', 'release') AND call.reference IS NULL THEN
        SELECT * INTO before FROM holdkeeper.hold WHERE id = call.hold_id FOR NO KEY UPDATE SKIP LOCKED;
        names := holdkeeper.budgets_of(before);
    END IF;

    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF cardinality(names) = 1 THEN
        ignored := takes_turn AND (holdkeeper.skips_queue(names[1]) OR holdkeeper.wait_for_turn(names));
        SELECT ARRAY[stored] INTO budgets FROM holdkeeper.budget stored WHERE tenant_id = names[1]
        FOR NO KEY UPDATE SKIP LOCKED;
        at := holdkeeper.clock();
        budget := budgets[1];
        IF (holdkeeper.is_plain(budget) AND holdkeeper.needs_no_upkeep(budget, at)) IS NOT TRUE THEN
            RETURN NULL;
        END IF;
    ELSE
        IF is_reserve THEN
            names := holdkeeper.merged(names[:1], holdkeeper.with_links(holdkeeper.merged('{}', names[2:])));
            decision.answer := CASE WHEN is_short THEN holdkeeper.refuse_early(ARRAY[call], names) END;
            IF decision.answer IS NOT NULL THEN
                RETURN decision.answer;
            END IF;
        END IF;
        ignored := takes_turn AND holdkeeper.wait_for_turn(names);
        budgets := holdkeeper.lock_free_budgets(names);
        at := holdkeeper.clock();
        names := '{}';
        FOREACH budget IN ARRAY budgets LOOP
            IF NOT holdkeeper.needs_no_upkeep(budget, at) THEN
                RETURN NULL;
            END IF;
            names := array_append(names, budget.tenant_id);
        END LOOP;
        own := holdkeeper.budgets_for(call, before, budgets, names);
        IF own.refusal IS NOT NULL THEN
            RETURN NULL;
        END IF;
        names := own.names;
        budgets := own.budgets;
    END IF;

    IF is_reserve THEN
        PERFORM FROM holdkeeper.hold WHERE (idempotency_key, tenant_id) = (call.reference, call.tenant);
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    decision := holdkeeper.decide(call, before, budgets, names, at);
    IF (decision.change).charge < 0 THEN
        RETURN NULL;
    END IF;
    ignored := (decision.hold).id IS NULL OR holdkeeper.save_alone(decision.hold, decision.change, budgets, at);
    RETURN json_build_array(decision.answer);
END $$;

-- Returns the calls' answers, in order.
CREATE OR REPLACE FUNCTION holdkeeper.apply_calls(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE sql AS $$
    SELECT coalesce(
        CASE WHEN wait_for IS NULL AND json_array_length(batch) = 1
             THEN holdkeeper.apply_alone(json_populate_record(NULL::holdkeeper.call, batch -> 0), takes_turn) END,
        holdkeeper.apply_batch(batch, lock_wait_ms, wait_for, takes_turn))
$$;
