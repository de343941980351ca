-- The calls on settings, each as a plan.

-- Runs a plan, and answers with its `changes`. The call's `reference` makes a retry harmless, even after a later
-- change. It waits `lock_wait_ms` for budgets, and hardly at all for anything else.
CREATE OR REPLACE FUNCTION holdkeeper.run_plan(call jsonb, lock_wait_ms integer) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '5ms' AS $$
DECLARE
    answer text;
BEGIN
    INSERT INTO holdkeeper.receipt (op, tenant_id, reference, at)
    VALUES (call ->> 'op', coalesce(left(call ->> 'tenant', 255), ''), call ->> 'reference', holdkeeper.clock())
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN json_build_object('status', 'replayed', 'changes', '[]'::json, 'kept', '[]'::json);
    END IF;
    answer := json_build_object(
        'status', 'ok', 'changes', holdkeeper.apply_plan(call, lock_wait_ms), 'kept', coalesce(call -> 'kept', '[]'));
    PERFORM holdkeeper.give_up(CASE
        WHEN (call -> 'dry_run')::boolean THEN answer::json
        WHEN holdkeeper.is_late((call ->> 'not_after')::double precision) THEN holdkeeper.refusal('busy', NULL) END);
    RETURN answer;
EXCEPTION
    WHEN SQLSTATE 'HK004' THEN
        GET STACKED DIAGNOSTICS answer = PG_EXCEPTION_DETAIL;
        RETURN answer;
    WHEN lock_not_available THEN  -- on the links, or on a new budget's row; see wait_after()
        RETURN json_build_object('status', 'busy', 'message', NULL, 'new_budget', call ->> 'tenant', 'links', true);
END $$;

-- A sync's plan, with the deletion of what an earlier one made and this one lacks. Whatever is blocked is `kept`.
CREATE OR REPLACE FUNCTION holdkeeper.with_pruning(call jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    WITH gone AS (
        SELECT 'budget' AS kind, tenant_id AS name, own ->> 'mode' IS NOT DISTINCT FROM 'blocked' AS is_blocked
        FROM holdkeeper.budget WHERE is_synced AND NOT call -> 'budgets' ? tenant_id
        UNION ALL
        SELECT 'default', prefix, settings ->> 'mode' IS NOT DISTINCT FROM 'blocked'
        FROM holdkeeper.budget_default WHERE is_synced AND NOT call -> 'defaults' ? prefix)
    SELECT call || jsonb_build_object(
        'budgets', coalesce(
            jsonb_object_agg(name, 'null'::jsonb) FILTER (WHERE kind = 'budget' AND NOT is_blocked), '{}')
            || (call -> 'budgets'),
        'defaults', coalesce(
            jsonb_object_agg(name, 'null'::jsonb) FILTER (WHERE kind = 'default' AND NOT is_blocked), '{}')
            || (call -> 'defaults'),
        'kept', coalesce(jsonb_agg(jsonb_build_object('kind', kind, 'name', name) ORDER BY kind, name)
                         FILTER (WHERE is_blocked), '[]'))
    FROM gone
$$;

CREATE OR REPLACE FUNCTION holdkeeper.sync_plan(call jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    call := '{"budgets": {}, "defaults": {}}' || call;
    RETURN CASE WHEN (call -> 'prune')::boolean THEN holdkeeper.with_pruning(call) ELSE call END;
END $$;

-- The answer to a `set_budget` that was applied. A budget that is unknown again by now allows nothing.
CREATE OR REPLACE FUNCTION holdkeeper.balance_once_set(tenant text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    answer CONSTANT json := holdkeeper.balance_of(tenant);
BEGIN
    RETURN CASE WHEN answer ->> 'status' = 'ok' THEN answer ELSE json_build_object(
        'status', 'ok', 'balance', holdkeeper.balance_json(holdkeeper.in_period(
            holdkeeper.with_settings(holdkeeper.stored_budget(tenant), '{"caps": {"month": "0"}}'),
            holdkeeper.clock()))) END;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_on_settings(op text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT op IN ('set_budget', 'delete_budget', 'set_default', 'delete_default', 'sync', 'set_allowance', 'end_grant')
$$;

-- Applies one call on settings, and returns its answer.
CREATE OR REPLACE FUNCTION holdkeeper.configure(call json, lock_wait_ms integer, client_version integer) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    ignored boolean := holdkeeper.admit(client_version);
    plan jsonb := call;
    answer json := holdkeeper.refusal_unless_application('change budgets, defaults or credit');
BEGIN
    IF answer IS NOT NULL THEN
        RETURN answer;
    ELSIF plan -> 'tenant' = 'null' THEN
        RETURN holdkeeper.refusal('invalid_input', 'tenant is required.');
    ELSIF plan -> 'prefix' = 'null' THEN
        RETURN holdkeeper.refusal('invalid_input', 'prefix is required.');
    -- An old snapshot would not see a new budget that counts against what is deleted.
    ELSIF plan ->> 'op' ^@ 'delete_' AND current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN holdkeeper.refusal('invalid_input', 'Deleting needs a transaction at READ COMMITTED.');
    END IF;
    CASE plan ->> 'op'
    WHEN 'set_allowance', 'end_grant' THEN
        RETURN holdkeeper.change_credit(plan, lock_wait_ms);
    WHEN 'set_budget', 'delete_budget' THEN
        plan := plan || jsonb_build_object('budgets', jsonb_build_object(plan ->> 'tenant', plan -> 'settings'));
    WHEN 'set_default', 'delete_default' THEN
        plan := plan || jsonb_build_object('defaults', jsonb_build_object(plan ->> 'prefix', plan -> 'settings'));
    WHEN 'sync' THEN
        plan := holdkeeper.sync_plan(plan);
    END CASE;
    answer := holdkeeper.run_plan(plan, lock_wait_ms);
    IF plan ->> 'op' = 'set_budget' AND answer ->> 'status' IN ('ok', 'replayed') THEN
        RETURN holdkeeper.balance_once_set(plan ->> 'tenant');
    END IF;
    RETURN answer;
END $$;

-- What a sync would change, for roles that may not apply one. Its writes are taken back before it returns.
CREATE OR REPLACE FUNCTION holdkeeper.try_sync(call json, client_version integer) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$  -- its client may have gone
BEGIN
    PERFORM holdkeeper.admit(client_version);
    RETURN holdkeeper.run_plan(holdkeeper.sync_plan(call::jsonb || '{"op": "sync", "dry_run": true}'), 0);
END $$;

-- Deletes up to 500 followers that have nothing set on them, and have been idle for their default's `delete_after`.
-- Returns how many. It passes over those that are locked, and does nothing while someone is changing links.
CREATE OR REPLACE FUNCTION holdkeeper.delete_idle_budgets() RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    ignored boolean := holdkeeper.admit(NULL) AND holdkeeper.commit_durably();
    now timestamptz := holdkeeper.clock();
    names text[];
    idle holdkeeper.budget[];
BEGIN
    names := ARRAY(
        SELECT tenant_id FROM holdkeeper.budget_default followed, LATERAL (
            SELECT tenant_id FROM holdkeeper.budget
            WHERE follows = followed.prefix AND holdkeeper.is_idle(budget, followed.settings, now) OFFSET 0) followers
        WHERE followed.settings ? 'delete_after' LIMIT 500);
    IF names = '{}' THEN
        RETURN 0;
    END IF;
    PERFORM holdkeeper.lock_links();
    idle := holdkeeper.lock_budgets(names, 0);
    now := holdkeeper.clock();
    idle := ARRAY(SELECT holdkeeper.deleted(budget) FROM unnest(idle) budget WHERE holdkeeper.is_idle(
        budget, (SELECT settings FROM holdkeeper.budget_default WHERE prefix = budget.follows), now));
    PERFORM holdkeeper.save_settings(idle, 'daemon', now);
    RETURN cardinality(idle);
EXCEPTION WHEN lock_not_available THEN
    RETURN 0;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_idle(budget holdkeeper.budget, default_settings jsonb, now timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN budget.own = '{}' AND budget.held = 0
                 AND budget.used_at <= now - (default_settings ->> 'delete_after')::double precision * interval '1 s'
                THEN holdkeeper.some_member(budget.tenant_id, '{}') IS NULL
                     AND holdkeeper.credit_in_the_way(budget, now) IS NULL
                     -- A stopped allowance can be taken up again until then, which must not grant its period twice.
                     AND ((holdkeeper.account_of(budget)).renews_at > now) IS NOT TRUE END
$$;
