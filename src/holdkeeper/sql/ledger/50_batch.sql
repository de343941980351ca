-- Reading a batch of calls, and finding the rows that each of them needs.
--
-- No statement on a call's way leaves the planner a join of tables. A connection keeps its plans, and a join that was
-- planned while its table was small reads all of it.

CREATE OR REPLACE FUNCTION holdkeeper.read_calls(batch json, OUT calls holdkeeper.call[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call holdkeeper.call;
BEGIN
    calls := '{}';
    FOR call IN SELECT * FROM json_populate_recordset(NULL::holdkeeper.call, batch) LOOP
        call.problem := holdkeeper.call_problem(call);
        call.target := NULL;
        IF call.problem IS NULL THEN
            call.amount := holdkeeper.rounded(call.amount);
            call.target := CASE WHEN NOT holdkeeper.names_tenant(call) THEN call.hold_id END;
        END IF;
        calls := array_append(calls, call);
    END LOOP;
END $$;

-- The names of the budgets to lock. A heartbeat needs none, so that it never waits for one.
CREATE OR REPLACE FUNCTION holdkeeper.budgets_needed(calls holdkeeper.call[], OUT names text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call holdkeeper.call;
    with_links text[] := '{}';
    hold_ids uuid[] := '{}';
BEGIN
    names := '{}';
    FOREACH call IN ARRAY calls LOOP
        CONTINUE WHEN call.problem IS NOT NULL OR call.op = 'heartbeat';
        IF call.target IS NOT NULL THEN
            hold_ids := array_append(hold_ids, call.target);
        ELSIF call.op = 'grant' THEN
            names := array_append(names, call.tenant);
        ELSIF call.op = 'withdraw' THEN
            names := array_append(names, call.tenant);  -- so that it comes after a reserve that is applying just now
            hold_ids := array_append(hold_ids, call.hold_id);
        ELSE
            with_links := array_append(with_links, call.tenant) || call.also;
        END IF;
    END LOOP;
    IF with_links <> '{}' THEN
        names := names || holdkeeper.reach(with_links);
    END IF;
    IF hold_ids <> '{}' THEN
        names := names || ARRAY(
            SELECT unnest(holdkeeper.budgets_of(hold)) FROM holdkeeper.hold WHERE id = ANY (hold_ids));
    END IF;
    IF cardinality(names) > 1 THEN
        names := ARRAY(SELECT DISTINCT unnest(names));
    END IF;
END $$;

-- Points each call that names a reference at the hold that has it, if there is one. `hold_ids` are all the targets.
-- A reference is taken only under its tenant's lock, so this is reliable once the budgets are locked.
CREATE OR REPLACE FUNCTION holdkeeper.find_targets(INOUT calls holdkeeper.call[], OUT hold_ids uuid[])
LANGUAGE plpgsql AS $$
DECLARE
    call holdkeeper.call;
    has_reference boolean := false;
    taken record;
BEGIN
    hold_ids := '{}';
    FOREACH call IN ARRAY calls LOOP
        IF call.target IS NOT NULL THEN
            hold_ids := array_append(hold_ids, call.target);
        ELSE
            has_reference := has_reference OR holdkeeper.names_reference(call);
        END IF;
    END LOOP;
    IF has_reference THEN
        FOR taken IN
            SELECT asked.ordinality AS place, hold.id FROM unnest(calls) WITH ORDINALITY asked, LATERAL (
                SELECT id FROM holdkeeper.hold
                WHERE (idempotency_key, tenant_id) = (asked.reference, asked.tenant) LIMIT 1) hold
            WHERE asked.op IN ('reserve', 'withdraw')
        LOOP
            calls[taken.place].target := taken.id;
            hold_ids := array_append(hold_ids, taken.id);
        END LOOP;
    END IF;
END $$;

-- One text for the pair that is unique among holds.
CREATE OR REPLACE FUNCTION holdkeeper.reference_key(tenant text, reference text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT length(tenant)::text || ':' || tenant || reference $$;

-- The budgets that a call counts against, the tenant first, taken from the `locked` ones. A new hold or charge follows
-- their links as they stand under the locks. If one cannot be used, `refusal` says why.
CREATE OR REPLACE FUNCTION holdkeeper.budgets_for(
    call holdkeeper.call, hold holdkeeper.hold, locked holdkeeper.budget[], locked_names text[],
    OUT names text[], OUT budgets holdkeeper.budget[], OUT refusal json
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    follows_links CONSTANT boolean := call.op IN ('reserve', 'adjust');
    budget holdkeeper.budget;
    name text;
BEGIN
    budgets := '{}';
    names := CASE WHEN call.op = 'heartbeat' THEN '{}'
                  WHEN NOT follows_links AND hold.id = call.hold_id THEN holdkeeper.budgets_of(hold)
                  ELSE ARRAY[call.tenant] END;
    WHILE cardinality(budgets) < cardinality(names) LOOP
        name := names[cardinality(budgets) + 1];
        budget := locked[array_position(locked_names, name)];
        IF budget.tenant_id IS NULL OR (NOT budget.defined AND holdkeeper.names_tenant(call)) THEN
            refusal := CASE WHEN budget.tenant_id IS NULL THEN holdkeeper.without_budget(name)
                            ELSE holdkeeper.unknown_tenant(name) END;
            RETURN;
        END IF;
        budgets := array_append(budgets, budget);
        CONTINUE WHEN NOT follows_links;
        FOREACH name IN ARRAY call.also || budget.also LOOP
            IF name <> ALL (names) THEN
                names := array_append(names, name);
            END IF;
        END LOOP;
    END LOOP;
    IF hold.id IS NULL AND holdkeeper.count_problem(cardinality(names)) IS NOT NULL THEN
        refusal := holdkeeper.refusal('invalid_input', holdkeeper.count_problem(cardinality(names)));
    END IF;
END $$;
