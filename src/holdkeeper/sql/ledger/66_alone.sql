-- The short way for a batch of one. It takes the steps of apply_batch() by the same rules, without its bookkeeping.

-- Answers a plain reserve, progress, settle or release. For anything else, such as bad input, a repeated
-- reserve, a locked row, a new period or a give-back, it returns NULL with nothing changed.
CREATE OR REPLACE FUNCTION holdkeeper.apply_alone(call holdkeeper.call, takes_turn boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    names text[];
    is_short boolean;
    budgets holdkeeper.budget[];
    budget holdkeeper.budget;
    before holdkeeper.hold;
    own holdkeeper.own_budgets;
    decision holdkeeper.decision;
    change holdkeeper.change;
    at timestamptz;
    ignored boolean;
BEGIN
    IF call.op = 'reserve' THEN
        SELECT call.tenant || also || call.also, holdkeeper.lacks_room(stored, call.amount) AND mode <> 'observe'
        INTO names, is_short FROM holdkeeper.budget stored
        -- With outdated links it would take too few turns, and then the rest out of order.
        WHERE tenant_id = call.tenant AND defined AND holdkeeper.has_current_settings(stored);
    ELSIF call.op IN ('settle', 'progress', 'release') AND call.reference IS NULL THEN
        SELECT holdkeeper.budgets_of(hold) INTO names FROM holdkeeper.hold WHERE id = call.hold_id;
    END IF;
    IF names IS NULL OR holdkeeper.call_problem(call) IS NOT NULL THEN
        RETURN NULL;
    ELSIF cardinality(names) > 1 AND call.op = 'reserve' THEN
        names := holdkeeper.reach(ARRAY(SELECT DISTINCT unnest(call.tenant || call.also)));
    END IF;
    call.amount := holdkeeper.rounded(call.amount);
    IF is_short AND cardinality(names) > 1 THEN
        RETURN holdkeeper.refuse_alone(call, names);
    END IF;

    ignored := takes_turn AND holdkeeper.wait_for_turn(names);
    budgets := ARRAY(SELECT b FROM holdkeeper.budget b WHERE tenant_id = ANY (names) FOR NO KEY UPDATE SKIP LOCKED);
    IF call.op = 'reserve' THEN
        PERFORM FROM holdkeeper.hold WHERE (idempotency_key, tenant_id) = (call.reference, call.tenant);
    ELSE
        SELECT * INTO before FROM holdkeeper.hold WHERE id = call.hold_id FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF FOUND = (call.op = 'reserve') OR budgets = '{}' THEN
        RETURN NULL;
    END IF;
    at := holdkeeper.clock();
    budget := budgets[1];
    IF cardinality(names) > 1 OR budget.also <> '{}' OR NOT budget.defined THEN
        own := holdkeeper.budgets_for(call, before, budgets, ARRAY(SELECT tenant_id FROM unnest(budgets)));
        IF own.refusal IS NOT NULL THEN
            RETURN NULL;
        END IF;
        names := own.names;
        budgets := own.budgets;
    END IF;
    FOREACH budget IN ARRAY budgets LOOP
        IF NOT holdkeeper.is_current(budget, at) OR budget.has_kept_credit THEN
            RETURN NULL;
        END IF;
    END LOOP;

    decision := holdkeeper.decide(call, before, budgets, names, at);
    change := decision.change;
    IF change.charge < 0 THEN
        RETURN NULL;
    END IF;
    ignored := change.kind IS NOT NULL AND holdkeeper.post(change, budgets, at);
    ignored := (decision.hold).id IS NOT NULL
        AND holdkeeper.save_holds(ARRAY[decision.hold], ARRAY[before.id], (before.id IS NOT NULL)::integer);
    RETURN json_build_array(decision.answer);
END $$;

-- A reserve that its own tenant refuses needs no other budget's lock, so a client that keeps trying holds up nobody.
-- NULL, with nothing changed, if the refusal is not that simple.
CREATE OR REPLACE FUNCTION holdkeeper.refuse_alone(call holdkeeper.call, names text[]) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    own holdkeeper.budget[] := holdkeeper.lock_free_budgets(ARRAY[call.tenant]);
    at CONSTANT timestamptz := holdkeeper.clock();
    budgets CONSTANT holdkeeper.budget[] := own || ARRAY(
        SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (array_remove(names, call.tenant)));
BEGIN
    IF cardinality(budgets) = cardinality(names) AND holdkeeper.count_problem(cardinality(names)) IS NULL
       AND (SELECT bool_and(defined AND holdkeeper.is_current(budget, at)) FROM unnest(budgets) budget)
       AND (holdkeeper.refuser(budgets, call.amount)).tenant_id = call.tenant
       AND NOT EXISTS (SELECT FROM holdkeeper.hold WHERE (idempotency_key, tenant_id) = (call.reference, call.tenant))
    THEN
        RETURN json_build_array((holdkeeper.decide(call, NULL, own, ARRAY[call.tenant], at)).answer);
    END IF;
    RETURN NULL;
END $$;

-- Returns the calls' answers, in order.
CREATE OR REPLACE FUNCTION holdkeeper.apply_calls(batch json, lock_wait_ms integer, wait_for text, takes_turn boolean)
RETURNS json LANGUAGE sql AS $$
    SELECT coalesce(
        CASE WHEN wait_for IS NULL AND json_array_length(batch) = 1
             THEN holdkeeper.apply_alone(json_populate_record(NULL::holdkeeper.call, batch -> 0), takes_turn) END,
        holdkeeper.apply_batch(batch, lock_wait_ms, wait_for, takes_turn))
$$;
