-- Reserves that their own tenant refuses need no other budget's lock, so a client that keeps trying holds up nobody.

-- `calls` are reserves of one tenant, and `names` are their budgets. Returns their answers if the tenant refuses them
-- all, and otherwise NULL. It then leaves nothing changed or locked, since its caller goes on to wait for other locks.
CREATE OR REPLACE FUNCTION holdkeeper.refuse_early(calls holdkeeper.call[], names text[]) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    own_name CONSTANT text := (calls[1]).tenant;
    own holdkeeper.budget[];
    at timestamptz;
    budgets holdkeeper.budget[];
    call holdkeeper.call;
    answers json[] := '{}';
BEGIN
    own := holdkeeper.lock_free_budgets(ARRAY[own_name]);
    at := holdkeeper.clock();
    budgets := own || ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (array_remove(names, own_name)));
    IF cardinality(budgets) < cardinality(names) OR holdkeeper.count_problem(cardinality(names)) IS NOT NULL
       OR NOT (SELECT bool_and(defined AND holdkeeper.is_current(budget, at)) FROM unnest(budgets) budget) THEN
        RAISE SQLSTATE 'HK003';
    END IF;
    FOREACH call IN ARRAY calls LOOP
        IF (holdkeeper.refuser(budgets, call.amount)).tenant_id IS DISTINCT FROM own_name OR call.after_work
           OR EXISTS (SELECT FROM holdkeeper.hold WHERE (idempotency_key, tenant_id) = (call.reference, own_name)) THEN
            RAISE SQLSTATE 'HK003';
        END IF;
    END LOOP;
    FOREACH call IN ARRAY calls LOOP
        answers := array_append(answers, (holdkeeper.decide(call, NULL, own, ARRAY[own_name], at)).answer);
    END LOOP;
    RETURN to_json(answers);
EXCEPTION WHEN SQLSTATE 'HK003' THEN  -- only an exception gives a row's lock back
    RETURN NULL;
END $$;

-- The same for any batch. It looks first, without a lock, at whether that is worth trying.
CREATE OR REPLACE FUNCTION holdkeeper.refuse_batch_early(asked holdkeeper.batch) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    first holdkeeper.call;
    call holdkeeper.call;
BEGIN
    IF cardinality(asked.budgets) < 2 THEN
        RETURN NULL;
    END IF;
    first := asked.calls[1];
    FOREACH call IN ARRAY asked.calls LOOP
        IF (call.op, call.tenant, call.also, call.problem) IS DISTINCT FROM ('reserve', first.tenant, first.also, NULL)
        THEN
            RETURN NULL;
        END IF;
    END LOOP;
    PERFORM FROM holdkeeper.budget WHERE tenant_id = first.tenant AND holdkeeper.is_refused_by(budget, first.amount);
    RETURN CASE WHEN FOUND THEN holdkeeper.refuse_early(asked.calls, asked.budgets) END;
END $$;
