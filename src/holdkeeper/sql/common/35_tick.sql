-- One tick. A procedure that commits cannot have its owner's rights, so these two run with their caller's.

DROP TYPE IF EXISTS holdkeeper.expiry_attempt CASCADE;
CREATE TYPE holdkeeper.expiry_attempt AS (
    outcome text,  -- expired, skipped, budget_locked, failed, lock_timed_out or cancelled
    detail  text   -- the locked budget's name, or the error
);

-- Tries one hold, and notes a failure. It first waits `budget_wait_ms` for the budget `wait_for`, if any.
-- `other_wait_ms` is for the locks of a host's trigger.
CREATE OR REPLACE FUNCTION holdkeeper.try_expiry(
    hold_id uuid, tick_id text, renewable_before timestamptz, wait_for text, budget_wait_ms integer,
    other_wait_ms integer, as_caller boolean, OUT tried holdkeeper.expiry_attempt
) LANGUAGE plpgsql AS $$
DECLARE
    is_expired boolean;
    ignored text;
BEGIN
    -- A deferred trigger would otherwise fail at the commit, where nothing can catch it.
    SET CONSTRAINTS ALL IMMEDIATE;
    ignored := set_config('lock_timeout', other_wait_ms::text, true);
    IF wait_for IS NOT NULL THEN
        PERFORM holdkeeper.wait_for_budgets(hold_id, wait_for, budget_wait_ms);
    END IF;
    is_expired := CASE WHEN as_caller THEN holdkeeper.expire_hold(hold_id, tick_id, renewable_before)
                       ELSE holdkeeper.expire_hold_as_owner(hold_id, tick_id, renewable_before) END;
    tried.outcome := CASE WHEN is_expired THEN 'expired' ELSE 'skipped' END;
EXCEPTION
    WHEN SQLSTATE 'HK001' THEN
        tried.outcome := 'budget_locked';
        GET STACKED DIAGNOSTICS tried.detail = PG_EXCEPTION_DETAIL;
    WHEN query_canceled THEN
        tried.outcome := 'cancelled';
    WHEN OTHERS OR assert_failure THEN
        tried.outcome := CASE WHEN SQLSTATE = '55P03' THEN 'lock_timed_out' ELSE 'failed' END;
        tried.detail := SQLERRM;
        PERFORM holdkeeper.note_expiry_failure(hold_id, SQLERRM);
END $$;

-- Each hold commits by itself without waiting for the disk; the seal at the end flushes them all at once.
-- The procedure can outlive its client, so it stops by itself after `most_seconds`. A cancel ends it early, in order.
-- `left_some` says that more holds are waiting: beyond its 500, behind a locked budget, or when its time ran out.
CREATE OR REPLACE PROCEDURE holdkeeper.sweep(
    tick_id text, renewable_before timestamptz, most_seconds double precision,
    INOUT expired uuid[] DEFAULT NULL, INOUT failures jsonb DEFAULT NULL, INOUT left_some boolean DEFAULT NULL,
    INOUT seal_upto bigint DEFAULT NULL, INOUT seal_more boolean DEFAULT NULL,
    INOUT head_seq bigint DEFAULT NULL, INOUT head_chain text DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    most_attempts CONSTANT integer := 500;
    cutoff CONSTANT timestamptz := holdkeeper.clock();
    stop_at timestamptz;
    as_caller boolean;
    wait_left_ms integer := 900;           -- for budgets that stay locked, in the whole tick
    other_wait_ms integer := 256;          -- halved each time that it runs out
    locked_budgets text[] := '{}';
    attempts integer := 0;
    wanted integer;
    chosen uuid[];
    hold_id uuid;
    tried holdkeeper.expiry_attempt;
    wait_ms integer;
    ignored text;
BEGIN
    expired := '{}';
    failures := '{}';
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- and AND CHAIN keeps it so
    SET LOCAL search_path = pg_catalog, pg_temp;  -- after each commit, since a procedure can have no SET clause
    stop_at := clock_timestamp() + most_seconds * interval '1 s';
    as_caller := holdkeeper.needs_callers_rights();

    <<rounds>> LOOP
        wanted := most_attempts - attempts;
        ignored := set_config('synchronous_commit', 'off', true);
        chosen := CASE WHEN as_caller THEN holdkeeper.choose_lapsed(wanted, cutoff, renewable_before, locked_budgets)
                       ELSE holdkeeper.choose_lapsed_as_owner(wanted, cutoff, renewable_before, locked_budgets) END;
        left_some := coalesce(left_some, cardinality(chosen) = most_attempts);

        FOREACH hold_id IN ARRAY chosen LOOP
            COMMIT AND CHAIN;
            ignored := pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);  -- quicker than SET
            ignored := set_config('synchronous_commit', 'off', true);
            IF clock_timestamp() > stop_at THEN
                left_some := true;
                EXIT rounds;
            END IF;
            tried := holdkeeper.try_expiry(hold_id, tick_id, renewable_before, NULL, 0, other_wait_ms, as_caller);
            IF tried.outcome = 'budget_locked' AND tried.detail <> ALL (locked_budgets) AND wait_left_ms >= 1 THEN
                -- A share of what is left, so that budgets locked for long leave some for busy ones.
                wait_ms := (wait_left_ms + 3) / 4;
                tried := holdkeeper.try_expiry(
                    hold_id, tick_id, renewable_before, tried.detail, wait_ms, other_wait_ms, as_caller);
                wait_left_ms := wait_left_ms - CASE WHEN tried.outcome = 'budget_locked' THEN wait_ms ELSE 0 END;
            END IF;

            IF tried.outcome = 'expired' THEN
                expired := array_append(expired, hold_id);
                attempts := attempts + 1;
            ELSIF tried.outcome = 'budget_locked' AND tried.detail <> ALL (locked_budgets) THEN
                locked_budgets := locked_budgets || tried.detail;
                left_some := true;
            ELSIF tried.outcome IN ('failed', 'lock_timed_out') THEN
                failures := failures || jsonb_build_object(hold_id, tried.detail);
                attempts := attempts + 1;
                other_wait_ms := CASE tried.outcome WHEN 'failed' THEN other_wait_ms ELSE (other_wait_ms + 1) / 2 END;
            ELSIF tried.outcome = 'cancelled' THEN
                EXIT rounds;
            END IF;
        END LOOP;
        COMMIT AND CHAIN;
        SET LOCAL search_path = pg_catalog, pg_temp;
        -- Go round again only to refill the places of skipped holds.
        EXIT WHEN attempts = most_attempts OR cardinality(chosen) < wanted;
    END LOOP;

    expired := ARRAY(SELECT id FROM unnest(expired) id ORDER BY id);
    ignored := set_config('synchronous_commit', 'off', true) || set_config('lock_timeout', '2s', true);
    PERFORM holdkeeper.finish_tick(tick_id, expired);
    PERFORM holdkeeper.forget_failures(
        CASE WHEN as_caller THEN holdkeeper.outdated_failures() ELSE holdkeeper.outdated_failures_as_owner() END);
    COMMIT AND CHAIN;
    SET LOCAL search_path = pg_catalog, pg_temp;
    SELECT * INTO seal_upto, seal_more, head_seq, head_chain FROM holdkeeper.seal();
END $$;
