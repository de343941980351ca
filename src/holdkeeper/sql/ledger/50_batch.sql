-- Reading a batch of calls, and finding the rows that each of them needs.
--
-- No statement on a call's way leaves the planner a choice of joins. A connection keeps its plans, and a join that was
-- planned while its table was small reads all of it.

DROP TYPE IF EXISTS holdkeeper.batch, holdkeeper.locked_batch, holdkeeper.own_budgets CASCADE;
CREATE TYPE holdkeeper.batch AS (
    calls         holdkeeper.call[],
    budgets       text[],  -- that the calls name, or reach by links
    renewed_ids   uuid[],  -- of the holds that have a heartbeat, which never waits for a budget
    changed_ids   uuid[],  -- and of those that have another call
    has_reference boolean  -- some call finds its hold by its reference
);

CREATE OR REPLACE FUNCTION holdkeeper.read_batch(batch json) RETURNS holdkeeper.batch
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call holdkeeper.call;
    calls holdkeeper.call[] := '{}';
    renewed_ids uuid[] := '{}';
    changed_ids uuid[] := '{}';
    has_reference boolean := false;
    tenants text[] := '{}';
    tenants_with_links text[] := '{}';
BEGIN
    FOR call IN SELECT * FROM json_populate_recordset(NULL::holdkeeper.call, batch) LOOP
        call.problem := holdkeeper.call_problem(call);
        call.amount := CASE WHEN call.problem IS NULL THEN holdkeeper.rounded(call.amount) END;
        call.target := CASE WHEN NOT holdkeeper.names_tenant(call) THEN call.hold_id END;
        IF call.problem IS NOT NULL THEN
            NULL;
        ELSIF call.target IS NOT NULL THEN
            IF call.op = 'heartbeat' THEN
                renewed_ids := array_append(renewed_ids, call.hold_id);
            ELSE
                changed_ids := array_append(changed_ids, call.hold_id);
            END IF;
            IF call.op = 'resize' THEN
                tenants := holdkeeper.merged(tenants, (
                    SELECT holdkeeper.budgets_of(hold) FROM holdkeeper.hold WHERE id = call.hold_id));
            END IF;
        ELSIF call.op IN ('reserve', 'adjust') THEN
            has_reference := has_reference OR call.op = 'reserve';
            IF call.also IS NOT NULL THEN
                tenants_with_links := holdkeeper.merged(tenants_with_links, call.tenant || call.also);
            ELSIF call.tenant <> ALL (tenants_with_links) THEN
                tenants_with_links := array_append(tenants_with_links, call.tenant);
            END IF;
        ELSE  -- a grant, or a withdrawal, which must come after a reserve that is applying just now
            tenants := holdkeeper.merged(tenants, ARRAY[call.tenant]);
            IF call.op = 'withdraw' THEN
                has_reference := true;
                changed_ids := array_append(changed_ids, call.hold_id);
            END IF;
        END IF;
        calls := array_append(calls, call);
    END LOOP;
    RETURN ROW(calls, holdkeeper.merged(holdkeeper.with_links(tenants_with_links), tenants), renewed_ids, changed_ids,
               has_reference);
END $$;

CREATE TYPE holdkeeper.locked_batch AS (
    calls         holdkeeper.call[],
    holds         holdkeeper.hold[],
    budgets       holdkeeper.budget[],
    used          text[],  -- the names that take a default if they have no budget yet
    has_reference boolean
);

-- Locks the holds that the calls name by id, which tell it their budgets, and then all the budgets.
-- `wait_for` names a budget that an earlier attempt found locked. It gets `lock_wait_ms` before any other row is
-- locked, so that the wait delays nobody else, not even a heartbeat on one of these holds. The other budgets share as
-- long again, or two busy ones would never be won together.
CREATE OR REPLACE FUNCTION holdkeeper.lock_batch(
    asked holdkeeper.batch, lock_wait_ms integer, wait_for text, takes_turn boolean
) RETURNS holdkeeper.locked_batch LANGUAGE plpgsql AS $$
DECLARE
    names text[] := asked.budgets;
    hold_ids uuid[] := asked.renewed_ids || asked.changed_ids;
    holds holdkeeper.hold[] := '{}';
    budgets holdkeeper.budget[] := '{}';
    hold holdkeeper.hold;
    taken record;
    ignored boolean;
BEGIN
    IF wait_for IS NOT NULL AND NOT holdkeeper.wait_for_budget(wait_for, lock_wait_ms) THEN
        lock_wait_ms := 0;
    END IF;
    IF hold_ids <> '{}' THEN
        holds := holdkeeper.lock_holds(hold_ids);
    END IF;
    FOREACH hold IN ARRAY holds LOOP
        CONTINUE WHEN hold.id = ANY (asked.renewed_ids) AND hold.id <> ALL (asked.changed_ids);
        IF hold.also <> '{}' THEN
            names := holdkeeper.merged(names, holdkeeper.budgets_of(hold));
        ELSIF hold.tenant_id <> ALL (names) THEN
            names := array_append(names, hold.tenant_id);
        END IF;
    END LOOP;
    IF names <> '{}' THEN
        ignored := takes_turn AND holdkeeper.wait_for_turn(names);
        budgets := holdkeeper.lock_budgets(names, lock_wait_ms, asked.calls);
    END IF;

    IF asked.has_reference THEN
        -- A reference is taken only under its tenant's lock, so this is reliable once the budgets are locked.
        FOR taken IN
            SELECT call.ordinality AS place, stored.id FROM unnest(asked.calls) WITH ORDINALITY call, LATERAL (
                SELECT id FROM holdkeeper.hold
                WHERE (idempotency_key, tenant_id) = (call.reference, call.tenant) LIMIT 1) stored
            WHERE call.op IN ('reserve', 'withdraw')
        LOOP
            asked.calls[taken.place].target := taken.id;
            hold_ids := array_append(hold_ids, taken.id);
        END LOOP;
        IF FOUND THEN
            holds := holdkeeper.lock_holds(hold_ids);
        END IF;
    END IF;
    RETURN ROW(asked.calls, holds, budgets, asked.budgets, asked.has_reference);
END $$;

-- One text for the pair that is unique among holds.
CREATE OR REPLACE FUNCTION holdkeeper.reference_key(tenant text, reference text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT length(tenant)::text || ':' || tenant || reference $$;

-- The budget of a common call that names just one, or NULL. If that is_plain(), budgets_for() is not needed.
CREATE OR REPLACE FUNCTION holdkeeper.only_budget(call holdkeeper.call, hold holdkeeper.hold) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN call.op = 'reserve' AND coalesce(call.also, '{}') = '{}' THEN call.tenant
                WHEN call.op IN ('settle', 'progress', 'release') AND hold.also = '{}'
                THEN hold.tenant_id COLLATE "default" END
$$;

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
        IF budget.tenant_id IS NULL OR (
            NOT budget.defined AND call.op IN ('reserve', 'adjust', 'grant') AND NOT holdkeeper.is_late_reserve(call)
        ) THEN
            refusal := CASE WHEN budget.tenant_id IS NULL THEN holdkeeper.without_budget(name)
                            ELSE holdkeeper.unknown_tenant(name) END;
            IF holdkeeper.is_late_reserve(call) AND refusal ->> 'status' <> 'busy' THEN  -- see try_adding_unknown()
                refusal := holdkeeper.refusal('busy', NULL);
            END IF;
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
