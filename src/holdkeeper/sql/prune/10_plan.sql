-- What can be pruned besides the start of the chain. Each of these reads whole tables, so a run asks only once.

-- Parts of steps, with `size` rows each: holds whose records have left the chain, or that were inserted closed; events,
-- since none is sent after three days; and receipts that guard only against a retry.
CREATE OR REPLACE FUNCTION holdkeeper.other_steps(before timestamptz, size integer) RETURNS SETOF jsonb
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    WITH old(part, key) AS (
        SELECT 'holds', to_jsonb(id) FROM holdkeeper.hold
        WHERE state <> 'held' AND created_at < before
          AND (SELECT true FROM holdkeeper.audit WHERE (extra ->> 'hold_id') COLLATE "C" = id::text LIMIT 1) IS NULL
        UNION ALL
        SELECT 'events', to_jsonb(seq) FROM holdkeeper.event WHERE at < before
        UNION ALL
        SELECT 'receipts', jsonb_build_array(reference, tenant_id, op) FROM holdkeeper.receipt
        WHERE at < before AND op NOT IN ('grant', 'adjust', 'refund')
          AND (SELECT state FROM holdkeeper.hold WHERE id = hold_id) IS DISTINCT FROM 'held'
    )
    SELECT jsonb_object_agg(part, keys) FROM (
        SELECT step, part, jsonb_agg(key) AS keys
        FROM (SELECT *, (row_number() OVER () - 1) / size AS step FROM old) numbered GROUP BY step, part) parts
    GROUP BY step ORDER BY step
$$;

-- Old holds with a refund of nothing since `before`. That is the one recent activity that has no audit record.
CREATE OR REPLACE FUNCTION holdkeeper.holds_refunded_nothing(before timestamptz) RETURNS uuid[]
LANGUAGE sql STABLE SET jit = off AS $$
    SELECT ARRAY(
        SELECT DISTINCT hold_id FROM holdkeeper.receipt JOIN holdkeeper.hold ON id = hold_id
        WHERE op = 'refund' AND at >= before AND created_at < before
          AND NOT EXISTS (SELECT FROM holdkeeper.charge WHERE hold_id = hold.id AND at >= before))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.is_deleted(budget holdkeeper.budget) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT NOT budget.defined AND budget.follows IS NULL AND budget.own = '{}' $$;

-- Budgets that were deleted, and have had no history since `before`. One that is not `is_erasable` has a hold or a
-- charge that stays. `named_in` says what else has its name: a `receipt`, or `settings` of another budget or a default.
-- Until the other steps are done, `is_foreseen` leaves out what those will take.
CREATE OR REPLACE FUNCTION holdkeeper.deleted_budgets(before timestamptz, cut_seq bigint, is_foreseen boolean)
RETURNS TABLE (name text, is_erasable boolean, named_in text[])
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_nestloop = off SET jit = off AS $$
#variable_conflict use_column
BEGIN
    IF NOT EXISTS (SELECT FROM holdkeeper.budget WHERE holdkeeper.is_deleted(budget)) THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH history(name, what) AS (
        SELECT unnest(tenant || also), CASE
            WHEN place > cut_seq OR at >= before THEN 'recent'
            WHEN kind = 'budget_deleted' THEN 'deletion'
            WHEN NOT is_foreseen AND (hold_id IS NOT NULL OR charge IS NOT NULL) THEN 'kept' END
        FROM holdkeeper.records
        UNION ALL SELECT unnest(tenant_id || also), 'kept' FROM holdkeeper.hold WHERE state = 'held' OR NOT is_foreseen
        UNION ALL SELECT unnest(tenant_id || also), 'kept'
            FROM holdkeeper.hold JOIN holdkeeper.referenced_holds(NULL) id USING (id)
        UNION ALL SELECT tenant_id, 'recent' FROM holdkeeper.receipt WHERE at >= before
        UNION ALL SELECT tenant_id, 'recent' FROM holdkeeper.event WHERE at >= before
    ), quiet AS (
        SELECT tenant_id AS name, NOT bool_or(what = 'kept') AS is_erasable
        FROM holdkeeper.budget JOIN history ON name = tenant_id WHERE holdkeeper.is_deleted(budget) GROUP BY tenant_id
        HAVING bool_or(what = 'deletion') AND NOT bool_or(what = 'recent')
    ), mention(name, owner, what) AS (
        SELECT unnest(also), tenant_id, 'receipt' FROM holdkeeper.receipt
        UNION ALL
        SELECT jsonb_array_elements_text(coalesce(own -> 'also', '[]') || to_jsonb(also)), tenant_id, 'settings'
        FROM holdkeeper.budget
        UNION ALL
        SELECT jsonb_array_elements_text(extra #> '{budget, also}'), extra ->> 'tenant_id', 'settings'
        FROM holdkeeper.every_record WHERE extra ? 'budget' AND (place > cut_seq OR NOT is_foreseen)
    ), lasting AS (
        SELECT name, array_agg(DISTINCT what) AS named_in FROM mention
        WHERE NOT EXISTS (SELECT FROM quiet WHERE quiet.name = mention.owner AND is_erasable) GROUP BY name
    )
    SELECT name COLLATE "default", is_erasable, coalesce(named_in, '{}') FROM quiet LEFT JOIN lasting USING (name);
END $$;
