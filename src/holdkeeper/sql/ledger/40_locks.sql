-- Locking budgets and holds. Nothing here waits for long while it has a row locked, so no call can be in a deadlock.
-- Rows that stay locked are left out of the result. Their calls are answered `busy`, and are sent again.

-- Batches that need the same budget queue here first, in order of arrival. Only batches queue, and each commits at once.
-- So this wait is short, and a row that is still locked after it is in someone else's transaction.
-- Budgets share 1,024 queues, which bounds the server's memory for locks.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_turn(names text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    lock_class CONSTANT integer := 1752132708;  -- "hold" in ASCII
BEGIN
    IF cardinality(names) = 1 THEN
        RETURN pg_advisory_xact_lock(lock_class, hashtext(names[1]) & 1023) IS NOT NULL;
    END IF;
    PERFORM pg_advisory_xact_lock(lock_class, queue)
    FROM (SELECT DISTINCT hashtext(name) & 1023 AS queue FROM unnest(names) name ORDER BY 1) queues;
    RETURN true;
END $$;

-- False if the wait ran out.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budget(name text, lock_wait_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$  -- the SET clause puts the caller's timeout back
BEGIN
    PERFORM set_config('lock_timeout', greatest(ceil(lock_wait_ms), 1)::text, true);
    PERFORM FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- `wait_for` names a budget that an earlier attempt found locked. It gets `lock_wait_ms`, before any other is locked, so
-- that the wait delays no other budget. The rest share as long again, or two busy budgets would never be won together.
CREATE OR REPLACE FUNCTION holdkeeper.lock_budgets(
    names text[], lock_wait_ms integer, wait_for text, OUT locked holdkeeper.budget[]
) LANGUAGE plpgsql AS $$
DECLARE
    give_up_at timestamptz;
    name text;
BEGIN
    IF wait_for IS NOT NULL AND NOT holdkeeper.wait_for_budget(wait_for, lock_wait_ms) THEN
        lock_wait_ms := 0;
    END IF;
    locked := ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (names) FOR NO KEY UPDATE SKIP LOCKED);
    IF cardinality(locked) < cardinality(names) AND lock_wait_ms > 0 THEN
        give_up_at := clock_timestamp() + lock_wait_ms * interval '1 ms';
        FOR name IN SELECT unnest(names) EXCEPT SELECT tenant_id COLLATE "default" FROM unnest(locked) LOOP
            EXIT WHEN NOT holdkeeper.wait_for_budget(name, 1000 * extract(epoch FROM give_up_at - clock_timestamp()));
        END LOOP;
        locked := holdkeeper.lock_budgets(names, 0, NULL);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.lock_holds(ids uuid[]) RETURNS holdkeeper.hold[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT hold FROM holdkeeper.hold WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;
