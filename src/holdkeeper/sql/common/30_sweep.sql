-- The steps of a tick: choosing lapsed holds, expiring one, and recording how it went.
-- 32_row_security.sql copies those that read holds as NAME_as_owner, and decides which of the two a tick calls.

-- `renewable_before` spares the leases that a living worker may have had no chance to renew.
CREATE OR REPLACE FUNCTION holdkeeper.is_due(hold anyelement, renewable_before timestamptz, prefixes text[])
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.had_chance_to_renew(hold, renewable_before) AND NOT holdkeeper.is_covered(hold, prefixes)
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
    change holdkeeper.change;
    at timestamptz;
    ignored text;
BEGIN
    SELECT hold.expires_at, -holdkeeper.reserved(hold), holdkeeper.budgets_of(hold)
    INTO change.expires_at, change.held_change, change.budgets
    FROM @holds@ hold, (SELECT ARRAY(SELECT prefix FROM holdkeeper.policy) AS prefixes) cover
    -- IS TRUE keeps the planner on the primary key, even when stale statistics make a partial index look empty.
    WHERE hold.id = hold_id AND (hold.state = 'held') IS TRUE
      AND holdkeeper.is_due(hold, renewable_before, cover.prefixes)
    FOR UPDATE OF hold SKIP LOCKED;
    at := holdkeeper.clock();
    IF (change.expires_at < at) IS NOT TRUE THEN
        RETURN false;
    END IF;

    change.kind := 'hold_expired';
    change.hold_id := hold_id;
    change.tick_id := tick_id;
    ignored := holdkeeper.post_expiry(change, at);

    -- A host's trigger may name its tables without a schema. The path is put back when this function returns.
    ignored := set_config('search_path', $path$pg_catalog, @host@, pg_temp$path$, true);
    UPDATE @holds@ SET state = 'expired', refunded_at = at, refund_reason = 'tick_expired' WHERE id = hold_id;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'a trigger or a row policy dropped the update';
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budgets(hold_id uuid, wait_for text, lock_wait_ms integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF holdkeeper.wait_for_budget(wait_for, lock_wait_ms) THEN
        PERFORM holdkeeper.lock_budgets(holdkeeper.budgets_of(hold), lock_wait_ms) FROM @holds@ hold WHERE id = hold_id;
    END IF;
END $$;

-- A failing hold is retried on the next tick, then after 30 s, doubling to 5 minutes.
CREATE OR REPLACE FUNCTION holdkeeper.note_expiry_failure(failed_id uuid, message text) RETURNS void
LANGUAGE sql SET lock_timeout = '2s' AS $$
    INSERT INTO holdkeeper.expiry_failure AS failure (hold_id, failures, retry_at, error)
    VALUES (failed_id, 1, holdkeeper.clock(), message)
    ON CONFLICT (hold_id) DO UPDATE SET
        failures = failure.failures + 1,
        retry_at = excluded.retry_at + least(30 * 2 ^ least(failure.failures - 1, 4), 300) * interval '1 s',
        error = excluded.error
$$;

-- Holds that failed to expire, and have since been closed, renewed or deleted.
CREATE OR REPLACE FUNCTION holdkeeper.outdated_failures() RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    RETURN ARRAY(
        SELECT hold_id FROM holdkeeper.expiry_failure
        WHERE (SELECT state = 'held' AND expires_at < at FROM @holds@ WHERE id = hold_id) IS NOT TRUE);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.forget_failures(outdated uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM holdkeeper.expiry_failure WHERE hold_id = ANY (ARRAY(
        SELECT hold_id FROM holdkeeper.expiry_failure WHERE hold_id = ANY (outdated) FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.finish_tick(tick_id text, expired uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF expired <> '{}' THEN
        INSERT INTO holdkeeper.audit_pending (at, kind, tick_id, expired_hold_ids)
        VALUES (holdkeeper.clock(), 'cleanup_run_completed', tick_id, expired);
    END IF;
END $$;

-- Lapsed holds that are still to expire. The order only picks the index, as in choose_lapsed.
CREATE OR REPLACE FUNCTION holdkeeper.count_lapsed(OUT pending bigint, OUT oldest_seconds double precision)
LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    prefixes CONSTANT text[] := ARRAY(SELECT prefix FROM holdkeeper.policy);
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    SELECT count(*), extract(epoch FROM at) - extract(epoch FROM min(expires_at) FILTER (WHERE isfinite(expires_at)))
    INTO pending, oldest_seconds
    FROM (SELECT expires_at FROM @holds@ hold
          WHERE state = 'held' AND expires_at < at AND NOT holdkeeper.is_covered(hold, prefixes)
          ORDER BY expires_at) lapsed;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.backlog(OUT pending bigint, OUT oldest_pending_seconds double precision)
LANGUAGE plpgsql AS $$
BEGIN
    IF holdkeeper.needs_callers_rights() THEN
        SELECT * INTO pending, oldest_pending_seconds FROM holdkeeper.count_lapsed();
    ELSE
        SELECT * INTO pending, oldest_pending_seconds FROM holdkeeper.count_lapsed_as_owner();
    END IF;
END $$;
