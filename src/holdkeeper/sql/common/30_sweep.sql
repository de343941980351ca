-- One tick. Only `sweep` commits; it runs with its caller's rights, and the functions do the privileged work.

-- `renewable_before` spares the leases that a living worker may have had no chance to renew.
CREATE OR REPLACE FUNCTION holdkeeper.is_due(hold anyelement, renewable_before timestamptz, prefixes text[])
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (NOT holdkeeper.is_renewable(hold) OR hold.expires_at < renewable_before)
       AND NOT holdkeeper.is_covered(hold, prefixes)
$$;

-- The first `wanted` lapsed holds that nobody has locked, in id order. Those that failed before come last in line.
-- With sorting off, stale statistics cannot lead the planner to an index that has the live holds first.
CREATE OR REPLACE FUNCTION holdkeeper.choose_lapsed(
    wanted integer, cutoff timestamptz, renewable_before timestamptz, locked_budgets text[]
) RETURNS uuid[] LANGUAGE plpgsql SET lock_timeout = '1s' SET enable_sort = off AS $$
DECLARE
    prefixes CONSTANT text[] := ARRAY(SELECT prefix FROM holdkeeper.policy);
    chosen uuid[];
BEGIN
    -- A table that takes no writes just now, as while an index is built, is no fault of any hold.
    LOCK TABLE @holds@ IN ROW EXCLUSIVE MODE;
    chosen := ARRAY(
        SELECT hold.id FROM @holds@ hold
        WHERE hold.state = 'held' AND hold.expires_at < cutoff
          AND holdkeeper.is_due(hold, renewable_before, prefixes)
          AND NOT holdkeeper.budgets_of(hold) && locked_budgets
          AND (SELECT true FROM holdkeeper.expiry_failure WHERE hold_id = hold.id) IS NULL
        ORDER BY hold.expires_at, hold.id LIMIT wanted
        FOR UPDATE SKIP LOCKED);
    chosen := chosen || ARRAY(
        SELECT hold_id FROM holdkeeper.expiry_failure failure,
            LATERAL (SELECT FROM @holds@ hold
                     WHERE hold.id = failure.hold_id
                       AND (hold.state = 'held' AND hold.expires_at < cutoff) IS TRUE
                       AND holdkeeper.is_due(hold, renewable_before, prefixes)
                       AND NOT holdkeeper.budgets_of(hold) && locked_budgets
                     FOR UPDATE SKIP LOCKED) due
        WHERE retry_at <= cutoff
        ORDER BY retry_at LIMIT wanted - cardinality(chosen));
    RETURN ARRAY(SELECT id FROM unnest(chosen) id ORDER BY id);
END $$;

-- Expires one hold; false if it is locked or no longer due. It waits for no row: a budget that is locked
-- raises HK001, with its name as the detail.
CREATE OR REPLACE FUNCTION holdkeeper.expire_hold(hold_id uuid, tick_id text, renewable_before timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    hold record;
    budget_name text;
    at timestamptz;
    ignored text;
BEGIN
    SELECT h.tenant_id, h.expires_at, holdkeeper.reserved(h) AS reserved, holdkeeper.budgets_of(h) AS budgets INTO hold
    FROM @holds@ h, (SELECT ARRAY(SELECT prefix FROM holdkeeper.policy) AS prefixes) cover
    -- IS TRUE keeps the planner on the primary key, even when stale statistics make a partial index look empty.
    WHERE h.id = hold_id AND (h.state = 'held') IS TRUE AND holdkeeper.is_due(h, renewable_before, cover.prefixes)
    FOR UPDATE OF h SKIP LOCKED;
    at := holdkeeper.clock();
    IF NOT FOUND OR (hold.expires_at < at) IS NOT TRUE THEN
        RETURN false;
    END IF;

    INSERT INTO holdkeeper.audit_pending (at, kind, tenant_id, also, hold_id, held_change, expires_at, tick_id)
    VALUES (at, 'hold_expired', hold.tenant_id, hold.budgets[2:], hold_id, -hold.reserved, hold.expires_at, tick_id);

    FOREACH budget_name IN ARRAY hold.budgets LOOP
        UPDATE holdkeeper.budget SET held = held - hold.reserved
        WHERE tenant_id = (
            SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id = budget_name FOR NO KEY UPDATE SKIP LOCKED);
        -- A hold that was edited by hand may name a budget that does not exist.
        IF NOT FOUND THEN
            IF EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = budget_name) THEN
                RAISE EXCEPTION 'budget is locked' USING ERRCODE = 'HK001', DETAIL = budget_name;
            END IF;
        END IF;
    END LOOP;

    -- A host's trigger may name its tables without a schema. The path is put back when this function returns.
    ignored := set_config('search_path', $path$pg_catalog, @host@, pg_temp$path$, true);
    UPDATE @holds@ SET state = 'expired', refunded_at = at, refund_reason = 'tick_expired'
    WHERE id = hold_id;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'a trigger or a row policy dropped the update';
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budgets(hold_id uuid, patience_ms integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM holdkeeper.lock_budgets(holdkeeper.budgets_of(hold), patience_ms, NULL)
    FROM @holds@ hold WHERE id = hold_id;
END $$;

-- A failing hold is retried on the next tick, then after 30 s, doubling to 5 minutes.
CREATE OR REPLACE FUNCTION holdkeeper.note_expiry_failure(failed_id uuid, message text) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO holdkeeper.expiry_failure AS failure (hold_id, failures, retry_at, error)
    VALUES (failed_id, 1, holdkeeper.clock(), message)
    ON CONFLICT (hold_id) DO UPDATE SET
        failures = failure.failures + 1,
        retry_at = excluded.retry_at + least(30 * 2 ^ least(failure.failures - 1, 4), 300) * interval '1 s',
        error = excluded.error
$$;

CREATE OR REPLACE FUNCTION holdkeeper.finish_tick(tick_id text, expired uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    IF expired <> '{}' THEN
        INSERT INTO holdkeeper.audit_pending (at, kind, tick_id, expired_hold_ids)
        VALUES (at, 'cleanup_run_completed', tick_id, expired);
    END IF;
    DELETE FROM holdkeeper.expiry_failure WHERE hold_id = ANY (ARRAY(
        SELECT hold_id FROM holdkeeper.expiry_failure
        WHERE (SELECT state = 'held' AND expires_at < at FROM @holds@ WHERE id = hold_id) IS NOT TRUE
        FOR UPDATE SKIP LOCKED));
END $$;

-- Each hold commits by itself without waiting for the disk; the seal at the end flushes them all at once.
-- The procedure can outlive its client, so it stops by itself after `most_seconds`. A cancel ends it early, in order.
CREATE OR REPLACE PROCEDURE holdkeeper.sweep(
    tick_id text, renewable_before timestamptz, most_seconds double precision,
    INOUT expired uuid[] DEFAULT NULL, INOUT failures jsonb DEFAULT NULL, INOUT was_full boolean DEFAULT NULL,
    INOUT seal_upto bigint DEFAULT NULL, INOUT seal_more boolean DEFAULT NULL,
    INOUT head_seq bigint DEFAULT NULL, INOUT head_chain text DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    most_attempts CONSTANT integer := 500;
    stop_at timestamptz;
    cutoff CONSTANT timestamptz := holdkeeper.clock();
    patience_ms double precision := 900;
    other_lock_ms integer := 256;  -- for a lock that a host's trigger wants; halved each time that it runs out
    locked_budgets text[] := '{}';
    attempts integer := 0;
    wanted integer;
    chosen uuid[];
    hold_id uuid;
    blocker text;
    has_waited boolean;
    wait_began timestamptz;
    ignored text;
BEGIN
    expired := '{}';
    failures := '{}';
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- and AND CHAIN keeps it so
    SET LOCAL search_path = pg_catalog, pg_temp;  -- after each commit, since a procedure can have no SET clause
    stop_at := clock_timestamp() + most_seconds * interval '1 s';

    <<rounds>> LOOP
        wanted := most_attempts - attempts;
        ignored := set_config('synchronous_commit', 'off', true);
        chosen := holdkeeper.choose_lapsed(wanted, cutoff, renewable_before, locked_budgets);
        was_full := coalesce(was_full, cardinality(chosen) = most_attempts);
        COMMIT AND CHAIN;
        SET LOCAL search_path = pg_catalog, pg_temp;

        FOREACH hold_id IN ARRAY chosen LOOP
            EXIT rounds WHEN clock_timestamp() > stop_at;
            ignored := set_config('synchronous_commit', 'off', true);
            has_waited := false;
            <<tries>> LOOP
                BEGIN
                    -- A deferred trigger would otherwise fail at the commit, where nothing can catch it.
                    SET CONSTRAINTS ALL IMMEDIATE;
                    ignored := set_config('lock_timeout', other_lock_ms::text, true);
                    IF has_waited THEN
                        -- A share of what is left, so that budgets locked for long leave some for busy ones.
                        wait_began := clock_timestamp();
                        PERFORM holdkeeper.wait_for_budgets(hold_id, ceil(patience_ms / 4)::integer);
                        patience_ms := patience_ms - 1000 * extract(epoch FROM clock_timestamp() - wait_began);
                    END IF;
                    IF holdkeeper.expire_hold(hold_id, tick_id, renewable_before) THEN
                        expired := array_append(expired, hold_id);
                        attempts := attempts + 1;
                    END IF;
                    EXIT tries;
                EXCEPTION
                    WHEN SQLSTATE 'HK001' THEN
                        GET STACKED DIAGNOSTICS blocker = PG_EXCEPTION_DETAIL;
                        EXIT tries WHEN blocker = ANY (locked_budgets);
                        IF has_waited OR patience_ms < 1 THEN
                            locked_budgets := locked_budgets || blocker;
                            EXIT tries;
                        END IF;
                        has_waited := true;
                    WHEN query_canceled THEN
                        expired := array_remove(expired, hold_id);
                        EXIT rounds;
                    WHEN OTHERS OR assert_failure THEN
                        IF SQLSTATE = '55P03' THEN
                            other_lock_ms := greatest(other_lock_ms / 2, 1);
                        END IF;
                        PERFORM holdkeeper.note_expiry_failure(hold_id, SQLERRM);
                        failures := failures || jsonb_build_object(hold_id, SQLERRM);
                        attempts := attempts + 1;
                        EXIT tries;
                END;
            END LOOP;
            COMMIT AND CHAIN;
            SET LOCAL search_path = pg_catalog, pg_temp;
        END LOOP;
        -- Go round again only to refill the places of skipped holds.
        EXIT WHEN attempts = most_attempts OR cardinality(chosen) < wanted;
    END LOOP;

    expired := ARRAY(SELECT id FROM unnest(expired) id ORDER BY id);
    ignored := set_config('synchronous_commit', 'off', true);
    PERFORM holdkeeper.finish_tick(tick_id, expired);
    COMMIT AND CHAIN;
    SET LOCAL search_path = pg_catalog, pg_temp;
    SELECT * INTO seal_upto, seal_more, head_seq, head_chain FROM holdkeeper.seal();
END $$;

-- Lapsed holds that are still to expire. The order only picks the index, as in choose_lapsed.
CREATE OR REPLACE FUNCTION holdkeeper.backlog(OUT pending bigint, OUT oldest_pending_seconds double precision)
LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    prefixes CONSTANT text[] := ARRAY(SELECT prefix FROM holdkeeper.policy);
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    SELECT count(*), extract(epoch FROM at) - extract(epoch FROM min(expires_at) FILTER (WHERE isfinite(expires_at)))
    INTO pending, oldest_pending_seconds
    FROM (SELECT expires_at FROM @holds@ hold
          WHERE state = 'held' AND expires_at < at AND NOT holdkeeper.is_covered(hold, prefixes)
          ORDER BY expires_at) lapsed;
END $$;
