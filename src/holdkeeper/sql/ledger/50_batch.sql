-- Reading a batch of calls, and finding the rows that each of them needs.
--
-- No statement on a call's way leaves the planner a join of tables. A connection keeps its plans, and a join that was
-- planned while its table was small reads all of it.

DROP TYPE IF EXISTS holdkeeper.batch, holdkeeper.own_budgets CASCADE;
CREATE TYPE holdkeeper.batch AS (
    calls         holdkeeper.call[],
    budgets       text[],  -- to lock
    used          text[],  -- those of them that take a default if they have no budget
    hold_ids      uuid[],  -- to lock
    has_reference boolean  -- some call finds its hold by its reference
);

CREATE OR REPLACE FUNCTION holdkeeper.read_batch(batch json) RETURNS holdkeeper.batch
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call holdkeeper.call;
    calls holdkeeper.call[] := '{}';
    hold_ids uuid[] := '{}';
    has_reference boolean := false;
    -- What leads to the budgets:
    tenants text[] := '{}';
    tenants_with_links text[] := '{}';
    holds_with_budgets uuid[] := '{}';
BEGIN
    FOR call IN SELECT * FROM json_populate_recordset(NULL::holdkeeper.call, batch) LOOP
        call.problem := holdkeeper.call_problem(call);
        call.target := CASE WHEN call.problem IS NULL AND NOT holdkeeper.names_tenant(call) THEN call.hold_id END;
        IF call.problem IS NULL THEN
            call.amount := holdkeeper.rounded(call.amount);
            has_reference := has_reference OR holdkeeper.names_reference(call);
            IF call.target IS NOT NULL THEN
                hold_ids := array_append(hold_ids, call.target);
                IF call.op = 'resize' THEN
                    tenants := tenants || (
                        SELECT holdkeeper.budgets_of(hold) FROM holdkeeper.hold WHERE id = call.target);
                ELSIF call.op <> 'heartbeat' THEN  -- which never waits for a budget
                    holds_with_budgets := array_append(holds_with_budgets, call.target);
                END IF;
            ELSIF call.op IN ('reserve', 'adjust') THEN
                tenants_with_links := array_append(tenants_with_links, call.tenant);
                IF call.also IS NOT NULL THEN
                    tenants_with_links := tenants_with_links || call.also;
                END IF;
            ELSE  -- a grant, or a withdrawal, which must come after a reserve that is applying just now
                tenants := array_append(tenants, call.tenant);
                holds_with_budgets := array_append(holds_with_budgets, call.hold_id);
            END IF;
        END IF;
        calls := array_append(calls, call);
    END LOOP;

    IF tenants_with_links <> '{}' THEN
        tenants := tenants || holdkeeper.reach(tenants_with_links);
    END IF;
    RETURN ROW(calls, ARRAY(
        SELECT unnest(tenants)
        UNION SELECT unnest(holdkeeper.budgets_of(hold)) COLLATE "default" FROM holdkeeper.hold
              WHERE id = ANY (holds_with_budgets)), tenants, hold_ids, has_reference);
END $$;

-- Points each call that names a reference at the hold that has it, if there is one.
-- A reference is taken only under its tenant's lock, so this is reliable once the budgets are locked.
CREATE OR REPLACE FUNCTION holdkeeper.find_references(INOUT batch holdkeeper.batch)
LANGUAGE plpgsql AS $$
DECLARE
    taken record;
BEGIN
    IF batch.has_reference THEN
        FOR taken IN
            SELECT asked.ordinality AS place, hold.id FROM unnest(batch.calls) WITH ORDINALITY asked, LATERAL (
                SELECT id FROM holdkeeper.hold
                WHERE (idempotency_key, tenant_id) = (asked.reference, asked.tenant) LIMIT 1) hold
            WHERE asked.op IN ('reserve', 'withdraw')
        LOOP
            batch.calls[taken.place].target := taken.id;
            batch.hold_ids := array_append(batch.hold_ids, taken.id);
        END LOOP;
    END IF;
END $$;

-- One text for the pair that is unique among holds.
CREATE OR REPLACE FUNCTION holdkeeper.reference_key(tenant text, reference text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT length(tenant)::text || ':' || tenant || reference $$;

CREATE TYPE holdkeeper.own_budgets AS (
    names   text[],  -- the tenant first
    budgets holdkeeper.budget[],
    refusal json     -- if one of them cannot be used
);

-- The budgets that a call counts against, taken from the `locked` ones. A new hold or charge follows their links as
-- they stand under the locks.
CREATE OR REPLACE FUNCTION holdkeeper.budgets_for(
    call holdkeeper.call, hold holdkeeper.hold, locked holdkeeper.budget[], locked_names text[]
) RETURNS holdkeeper.own_budgets LANGUAGE plpgsql STABLE AS $$
DECLARE
    follows_links CONSTANT boolean := call.op IN ('reserve', 'adjust');
    names text[] := CASE WHEN call.op = 'heartbeat' THEN '{}'
                         WHEN NOT follows_links AND hold.id = call.hold_id THEN holdkeeper.budgets_of(hold)
                         ELSE ARRAY[call.tenant] END;
    budgets holdkeeper.budget[] := '{}';
    budget holdkeeper.budget;
    name text;
    refusal json;
BEGIN
    WHILE cardinality(budgets) < cardinality(names) LOOP
        name := names[cardinality(budgets) + 1];
        budget := locked[array_position(locked_names, name)];
        budgets := array_append(budgets, budget);
        IF budget.tenant_id IS NULL OR (NOT budget.defined AND call.op IN ('reserve', 'adjust', 'grant')) THEN
            refusal := CASE WHEN budget.tenant_id IS NULL THEN holdkeeper.without_budget(name)
                            ELSE holdkeeper.unknown_tenant(name) END;
            -- A call that has applied is answered as a repeat, even if one of its budgets has been deleted since.
            RETURN ROW(names, budgets, CASE WHEN refusal ->> 'status' = 'busy' OR NOT holdkeeper.is_repeat(call, hold)
                                            THEN refusal END);
        END IF;
        CONTINUE WHEN NOT follows_links;
        FOREACH name IN ARRAY call.also || budget.also LOOP
            IF name <> ALL (names) THEN
                names := array_append(names, name);
            END IF;
        END LOOP;
    END LOOP;
    IF hold.id IS NULL AND holdkeeper.count_problem(cardinality(names)) IS NOT NULL THEN
        RETURN ROW(names, budgets, holdkeeper.refusal('invalid_input', holdkeeper.count_problem(cardinality(names))));
    END IF;
    RETURN ROW(names, budgets, NULL::json);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_repeat(call holdkeeper.call, hold holdkeeper.hold) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (call.op = 'reserve' AND hold.id IS NOT NULL) OR EXISTS (
        SELECT FROM holdkeeper.receipt WHERE (reference, tenant_id, op) = (call.reference, call.tenant, call.op))
$$;
