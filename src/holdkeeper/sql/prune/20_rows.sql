-- The rows that one step takes. What disagrees with its audit records stays, so pruning hides nothing from `check`.

-- The closed holds that the step names, or that have a record in it.
CREATE OR REPLACE FUNCTION holdkeeper.closed_holds(step holdkeeper.prune_step) RETURNS uuid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
    named CONSTANT uuid[] := step.holds || ARRAY(
        SELECT (extra ->> 'hold_id')::uuid FROM holdkeeper.audit
        WHERE seq > step.after_seq AND seq <= step.cut_seq AND extra ? 'hold_id');
BEGIN
    RETURN ARRAY(
        SELECT id FROM holdkeeper.hold
        WHERE id = ANY (named) AND state <> 'held'
          AND greatest(created_at, reconciled_at, refunded_at, settled_at) < step.before
        EXCEPT SELECT unnest(step.spared_holds));
END $$;

-- Locks the step's holds and the budgets that it erases, and leaves out those that someone is using just now.
CREATE OR REPLACE FUNCTION holdkeeper.lock_for_pruning(INOUT step holdkeeper.prune_step)
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
    closed CONSTANT uuid[] := holdkeeper.closed_holds(step);
BEGIN
    -- So that nobody adds a foreign key meanwhile. No call waits for these.
    LOCK TABLE holdkeeper.hold, holdkeeper.budget, holdkeeper.daily_total IN ROW EXCLUSIVE MODE;
    step.spared_holds := step.spared_holds || ARRAY(
        SELECT unnest(closed)
        EXCEPT SELECT id FROM (SELECT id FROM holdkeeper.hold WHERE id = ANY (closed) FOR UPDATE SKIP LOCKED) locked);
    step.budgets := ARRAY(
        SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id = ANY (step.budgets) FOR UPDATE SKIP LOCKED);
END $$;

-- Those of these holds, or with NULL of all, that a host's rows refer to.
CREATE OR REPLACE FUNCTION holdkeeper.referenced_holds(ids uuid[]) RETURNS SETOF uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key record;
BEGIN
    FOR key IN SELECT * FROM holdkeeper.foreign_keys() LOOP
        RETURN QUERY EXECUTE format(
            'SELECT id FROM holdkeeper.hold WHERE ($1 IS NULL OR id = ANY ($1)) AND (%s) IN (SELECT %s FROM %s)',
            key.our_columns, key.host_columns, key.host_table) USING ids;
    END LOOP;
END $$;

-- Those of the closed holds that nothing refers to, that have no record after the cut, and that agree with their
-- records, charge by charge.
CREATE OR REPLACE FUNCTION holdkeeper.finished_holds(step holdkeeper.prune_step) RETURNS uuid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
    closed CONSTANT uuid[] := holdkeeper.closed_holds(step);
    keys CONSTANT text[] := closed;
BEGIN
    RETURN ARRAY(
        WITH recorded AS MATERIALIZED (
            SELECT hold_id, tenant, also, place, at, state, held_change, charge FROM holdkeeper.records
            WHERE hold_key = ANY (keys))
        SELECT unnest(closed)
        EXCEPT
        SELECT holdkeeper.referenced_holds(closed)
        EXCEPT
        SELECT hold_id FROM recorded WHERE place > step.cut_seq OR at >= step.before
        EXCEPT
        SELECT hold_id FROM (
            SELECT hold_id, tenant, also, at, charge, -1 AS copies FROM recorded WHERE charge <> 0
            UNION ALL
            SELECT hold_id, tenant_id, also, at, amount, 1 FROM holdkeeper.charge WHERE hold_id = ANY (closed)) charges
        GROUP BY hold_id, tenant, also, at, charge HAVING sum(copies) <> 0
        EXCEPT
        SELECT hold_id FROM (
            SELECT hold_id, tenant, also, state, NULL AS own_state, held_change, charge, false AS by_hand FROM recorded
            UNION ALL
            SELECT id, tenant_id, also, NULL, state, 0, -holdkeeper.net_cost(hold), by_hand FROM holdkeeper.hold
            WHERE id = ANY (closed)) holds
        GROUP BY hold_id, tenant, also
        HAVING sum(held_change) <> 0 OR sum(charge) <> 0 OR CASE
            WHEN count(state) = 0 THEN NOT bool_or(by_hand)  -- one that was inserted closed has no record
            ELSE max(nullif(state, 'held')) IS DISTINCT FROM max(own_state) END);
END $$;

-- Pairs the records of the step's adjustments with their charges, which have no key. One of 0 has no charge.
CREATE OR REPLACE FUNCTION holdkeeper.with_adjustments(INOUT step holdkeeper.prune_step)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_nestloop = off AS $$
BEGIN
    WITH recorded AS (
        SELECT place, tenant, also, at, charge AS amount,
               row_number() OVER (PARTITION BY tenant, also, at, charge ORDER BY place) AS copy
        FROM holdkeeper.records
        WHERE place > step.after_seq AND place <= step.cut_seq AND kind = 'spend_adjusted' AND at < step.before
    ), stored AS (
        SELECT row_id, tenant, also, at, amount,
               row_number() OVER (PARTITION BY tenant, also, at, amount ORDER BY row_id) AS copy
        FROM (SELECT DISTINCT tenant, at, holdkeeper.utc_day(at) AS utc_day FROM recorded) instant, LATERAL (
            SELECT ctid AS row_id, also, amount FROM holdkeeper.charge
            WHERE day = ANY (ARRAY[utc_day - 1, utc_day, utc_day + 1]) AND tenant_id COLLATE "C" = tenant
              AND at = instant.at AND kind = 'adjust' OFFSET 0) of_instant
    )
    SELECT coalesce(array_agg(place), '{}'), array_remove(coalesce(array_agg(row_id), '{}'), NULL)
    INTO step.adjustments, step.adjustment_charges
    FROM recorded LEFT JOIN stored USING (tenant, also, at, amount, copy) WHERE row_id IS NOT NULL OR amount = 0;
END $$;

-- The step with exactly the holds, adjustments and budgets that go.
CREATE OR REPLACE FUNCTION holdkeeper.narrowed(INOUT step holdkeeper.prune_step)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    step.holds := holdkeeper.finished_holds(step);
    step := holdkeeper.with_adjustments(step);
    step.budgets := ARRAY(
        SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id = ANY (step.budgets) AND holdkeeper.is_deleted(budget)
          -- A refused call sets `used_at` too, so it only tells which budgets need a look at the latest records.
          AND (used_at < step.before OR tenant_id NOT IN (
              SELECT DISTINCT unnest(tenant || also) FROM holdkeeper.records WHERE place > step.seen_seq)));
END $$;

-- The rows that are archived and deleted, but for the chain's.
CREATE OR REPLACE FUNCTION holdkeeper.rows_to_prune(step holdkeeper.prune_step)
RETURNS TABLE (table_name text, row_ids tid[])
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF step.budgets = '{}' THEN
        RETURN QUERY VALUES
            ('hold', ARRAY(SELECT ctid FROM holdkeeper.hold WHERE id = ANY (step.holds))),
            ('charge', ARRAY(SELECT ctid FROM holdkeeper.charge WHERE hold_id = ANY (step.holds))
                       || step.adjustment_charges),
            ('event', ARRAY(SELECT ctid FROM holdkeeper.event WHERE seq = ANY (step.events))),
            ('receipt', ARRAY(
                SELECT row_id FROM jsonb_array_elements(step.receipts) key, LATERAL (
                    SELECT ctid AS row_id FROM holdkeeper.receipt
                    WHERE (reference, tenant_id, op) = (key ->> 0, key ->> 1, key ->> 2) OFFSET 0) found));
        RETURN;
    END IF;
    FOREACH table_name IN ARRAY '{daily_total, granted, credit_account, credit_grant, credit_move, credit_draw,
                                  refusal_count, event, event_mark, receipt}'::text[] LOOP
        -- The index by tenant has only these receipts. The others go with their age.
        EXECUTE format('SELECT ARRAY(SELECT ctid FROM holdkeeper.%I WHERE tenant_id = ANY ($1) %s)', table_name,
                       CASE WHEN table_name = 'receipt' THEN $sql$AND op IN ('grant', 'adjust', 'refund')$sql$ END)
        INTO row_ids USING step.budgets;
        RETURN NEXT;
    END LOOP;
END $$;
