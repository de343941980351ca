-- Locking budgets and holds. A batch locks its holds without waiting, then waits for its turn, then locks its budgets.
-- It never queues with a budget locked, and its waits for budgets are short, so no call can be in a deadlock.
-- Rows that stay locked are left out of the result. Their calls are answered `busy`, and are sent again.

-- Batches that need the same budget queue here first. Only batches queue, and each commits at once. So this wait is
-- short, and a budget that stays locked after it is in someone else's transaction.
-- Budgets share 1,024 queues. Each is a row, since a row's lock goes to a process that is running before one that
-- sleeps, which an advisory lock's does not.
CREATE TABLE IF NOT EXISTS holdkeeper.turn (queue integer PRIMARY KEY);
INSERT INTO holdkeeper.turn (queue) SELECT generate_series(0, 1023) ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION holdkeeper.queue_of(name text) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$ SELECT hashtext(name) & 1023 $$;

-- A lone call on one budget need not lock its queue's row if it gets this advisory lock, which is quicker. Batches on
-- one budget take that lock shared, so they wait for such a call, and none can skip them. Batches on several do not,
-- since they could need hundreds. They may find one such call still at work, and wait for the budget itself.
CREATE OR REPLACE FUNCTION holdkeeper.skips_queue(name text) RETURNS boolean
LANGUAGE sql AS $$ SELECT pg_try_advisory_xact_lock(1752132710, holdkeeper.queue_of(name)) $$;

-- Queues are joined in order, so a transaction must do this only once.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_turn(names text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(names) = 1 THEN
        PERFORM pg_advisory_xact_lock_shared(1752132710, queue)  -- see skips_queue()
        FROM holdkeeper.turn WHERE queue = holdkeeper.queue_of(names[1]) FOR UPDATE;
    ELSE
        PERFORM FROM holdkeeper.turn WHERE queue = ANY (ARRAY(SELECT holdkeeper.queue_of(unnest(names))))
        ORDER BY queue FOR UPDATE;
    END IF;
    RETURN true;
END $$;

-- False if the wait ran out. A name that is used for the first time gets its row here.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budget(name text, lock_wait_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$  -- the SET clause puts the caller's timeout back
BEGIN
    PERFORM set_config('lock_timeout', greatest(ceil(lock_wait_ms), 1)::text, true);
    PERFORM holdkeeper.add_followers(ARRAY[name]);
    PERFORM FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- All at once, or if an open transaction is adding one of them too, each by itself.
CREATE OR REPLACE FUNCTION holdkeeper.try_adding_followers(names text[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
BEGIN
    PERFORM holdkeeper.add_followers(names);
EXCEPTION WHEN lock_not_available THEN
    PERFORM holdkeeper.try_adding_followers(ARRAY[name]) FROM unnest(names) name WHERE cardinality(names) > 1;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.lock_free_budgets(names text[]) RETURNS holdkeeper.budget[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (names) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- The cost of work that ran unreserved counts under unknown names too. Each gets a row like a deleted budget's.
CREATE OR REPLACE FUNCTION holdkeeper.try_adding_unknown(call holdkeeper.call) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
BEGIN
    INSERT INTO holdkeeper.budget (tenant_id)
    SELECT name FROM unnest(holdkeeper.reach(call.tenant || call.also)) name
    WHERE (SELECT true FROM holdkeeper.budget WHERE tenant_id = name) IS NULL
    ON CONFLICT DO NOTHING;
EXCEPTION WHEN lock_not_available THEN NULL;  -- an open transaction is adding one of them, so the call is `busy`
END $$;

-- Those that are locked already share a wait of `lock_wait_ms`. `calls` are those that need them.
CREATE OR REPLACE FUNCTION holdkeeper.lock_budgets(
    names text[], lock_wait_ms integer, calls holdkeeper.call[] DEFAULT '{}', OUT locked holdkeeper.budget[]
) LANGUAGE plpgsql AS $$
DECLARE
    missing text[];
    give_up_at timestamptz;
    name text;
BEGIN
    locked := holdkeeper.lock_free_budgets(names);
    IF cardinality(locked) = cardinality(names) THEN
        RETURN;
    END IF;
    missing := ARRAY(SELECT unnest(names) EXCEPT SELECT tenant_id COLLATE "default" FROM unnest(locked));
    PERFORM holdkeeper.try_adding_followers(missing);
    PERFORM holdkeeper.try_adding_unknown(call) FROM unnest(calls) call
    WHERE holdkeeper.is_late_reserve(call) AND call.problem IS NULL;
    give_up_at := clock_timestamp() + lock_wait_ms * interval '1 ms';
    FOR name IN SELECT unnest(missing)
                EXCEPT SELECT tenant_id COLLATE "default" FROM unnest(holdkeeper.lock_free_budgets(missing))
    LOOP
        EXIT WHEN lock_wait_ms = 0
            OR NOT holdkeeper.wait_for_budget(name, 1000 * extract(epoch FROM give_up_at - clock_timestamp()));
    END LOOP;
    locked := locked || holdkeeper.lock_free_budgets(missing);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.lock_holds(ids uuid[]) RETURNS holdkeeper.hold[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT hold FROM holdkeeper.hold WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;
