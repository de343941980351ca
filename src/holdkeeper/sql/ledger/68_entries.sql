-- The two ways in: a batch that commits by itself, and one call in the caller's transaction.

-- Each write begins here. A migration locks the table that this reads, so the write waits before any of the logic that
-- the migration replaces has begun.
-- `client_version` is the schema version that the caller was written for; a caller of version 1 states none. An older
-- client could mistake a newer status for a success, and may have connected before the upgrade, so each write checks.
CREATE OR REPLACE FUNCTION holdkeeper.admit(client_version integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM holdkeeper.installation WHERE only_row AND oldest_client > client_version;
    IF FOUND THEN
        RAISE 'a newer release has migrated this database; upgrade holdkeeper';
    END IF;
    RETURN true;
END $$;

-- Applies a batch of calls on money, and returns an array of their answers.
-- A new hold can wait for a hand INSERT with the same reference, which in turn waits for the budget. So it gives up
-- before PostgreSQL looks for a deadlock, and is sent again.
CREATE OR REPLACE FUNCTION holdkeeper.apply(
    batch json, lock_wait_ms integer, wait_for text DEFAULT NULL, client_version integer DEFAULT 1,
    takes_turn boolean DEFAULT false
) RETURNS json LANGUAGE plpgsql SET lock_timeout = '800ms' AS $$
DECLARE
    ignored boolean := holdkeeper.admit(client_version);
BEGIN
    RETURN holdkeeper.apply_calls(batch, lock_wait_ms, wait_for, takes_turn);
END $$;

CREATE SEQUENCE IF NOT EXISTS holdkeeper.flushes;

-- A commit waits for the disk only if its transaction has written to the log. This is the cheapest such write.
-- It sets its own rights here, so that privileges.sql adds none of the planner's settings, which would slow it.
CREATE OR REPLACE FUNCTION holdkeeper.write_to_log() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN setval('holdkeeper.flushes', 1) = 1;
END $$;

-- Makes this transaction's commit wait until all that was committed before it is on disk, and on a synchronous standby.
-- Nothing but a cancel ends a wait for a standby, and some proxies pass none on. So each `sender` has one such wait at
-- a time: its retries give up here after 1 s instead of piling up in the server.
-- It is one expression, run from left to right, so that the server inlines it. Each setting is changed only if need be.
CREATE OR REPLACE FUNCTION holdkeeper.flush(sender integer) RETURNS boolean
LANGUAGE sql AS $$
    SELECT (pg_try_advisory_xact_lock(1752132709, sender) IS NOT FALSE
            OR set_config('lock_timeout', '1s', true) || pg_advisory_xact_lock(1752132709, sender)::text IS NOT NULL)
       -- A wait that is cancelled ends with only a warning, which the client must get.
       AND (current_setting('client_min_messages') <> 'error'
            OR set_config('client_min_messages', 'warning', true) IS NOT NULL)
       AND holdkeeper.commit_durably() AND holdkeeper.write_to_log()
$$;

-- A batch from a client: `kind` is money, verdicts, or settings (one call). It commits without waiting, which frees its
-- locks, and only then waits for the disk. The log is sequential, so the batch is durable before the answers are sent,
-- and so is all that it saw. No lock waits for a disk, a standby or a client, and batches share their flushes.
-- A procedure that commits cannot have its owner's rights, so this runs with its caller's.
CREATE OR REPLACE PROCEDURE holdkeeper.submit(
    kind text, calls json, wait_for text, client_version integer, sender integer, INOUT answers json DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    lock_wait_ms CONSTANT integer := CASE WHEN wait_for IS NULL THEN 5 ELSE 250 END;
    ignored text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- or whoever waits for a lock would fail on winning it
    END IF;
    ignored := set_config('synchronous_commit', 'off', true);
    IF kind = 'money' THEN
        answers := holdkeeper.apply(calls, lock_wait_ms, wait_for, client_version, wait_for IS NULL);
    ELSE
        ignored := set_config('lock_timeout', '2s', true);  -- its client may have gone; apply() sets its own
        IF kind = 'verdicts' THEN
            answers := holdkeeper.apply_verdicts(calls, lock_wait_ms, wait_for, client_version, wait_for IS NULL);
        ELSE
            answers := json_build_array(holdkeeper.configure(calls -> 0, lock_wait_ms, client_version));
        END IF;
    END IF;
    COMMIT;
    ignored := holdkeeper.flush(sender);
    COMMIT;
END $$;

-- Waits, with no limit of its own, for what a `busy` answer names. PostgreSQL sees this wait, so it can end a deadlock
-- between two transactions of several calls.
CREATE OR REPLACE FUNCTION holdkeeper.wait_after(busy json) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF busy ->> 'message' IS NOT NULL THEN
        PERFORM holdkeeper.add_followers(ARRAY[busy ->> 'message']);
        PERFORM FROM holdkeeper.budget WHERE tenant_id = busy ->> 'message' FOR NO KEY UPDATE;
    ELSIF busy ->> 'hold_id' IS NOT NULL THEN
        PERFORM FROM holdkeeper.hold WHERE id = (busy ->> 'hold_id')::uuid FOR NO KEY UPDATE;
    ELSIF (busy ->> 'links')::boolean THEN
        BEGIN  -- only an insert can wait for a row that is not committed yet
            INSERT INTO holdkeeper.budget (tenant_id)
            SELECT busy ->> 'new_budget' WHERE busy ->> 'new_budget' IS NOT NULL ON CONFLICT DO NOTHING;
            RAISE SQLSTATE 'HK003';
        EXCEPTION WHEN SQLSTATE 'HK003' THEN NULL;
        END;
        PERFORM holdkeeper.lock_links();
    ELSE
        PERFORM pg_sleep(0.02);
        LOCK TABLE holdkeeper.installation IN ACCESS SHARE MODE;  -- a migration
        LOCK TABLE holdkeeper.budget, holdkeeper.hold IN ROW EXCLUSIVE MODE;
    END IF;
END $$;

-- Tries to lock these budgets too, within `wait_ms` in all.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_others(names text[], wait_ms integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    give_up_at CONSTANT timestamptz := clock_timestamp() + wait_ms * interval '1 ms';
    name text;
BEGIN
    FOREACH name IN ARRAY names LOOP
        EXIT WHEN NOT holdkeeper.wait_for_budget(name, 1000 * extract(epoch FROM give_up_at - clock_timestamp()));
    END LOOP;
END $$;

-- One call in the caller's transaction. If a row is locked, it lets go of all that it has locked, waits for that row
-- alone, and tries again. Two budgets may never be free at the same moment, so each attempt waits longer for those that
-- it found locked before, though never as long as PostgreSQL takes to look for a deadlock.
CREATE OR REPLACE FUNCTION holdkeeper.apply_one(call json, client_version integer DEFAULT 1) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    has_other_locks CONSTANT boolean := pg_current_xact_id_if_assigned() IS NOT NULL;
    found_locked text[] := '{}';
    lock_wait_ms integer := 0;
    deadlocks integer := 0;
    is_waiting boolean := false;
    answer json;
    ignored boolean := holdkeeper.commit_durably();
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM holdkeeper.admit(client_version), holdkeeper.fail_if_defaults_changed();
    END IF;
    LOOP
        BEGIN
            IF answer IS NOT NULL THEN
                is_waiting := true;
                PERFORM holdkeeper.wait_after(answer);
                is_waiting := false;
                lock_wait_ms := least(greatest(2 * lock_wait_ms, 50), 800);
                PERFORM holdkeeper.wait_for_others(found_locked, lock_wait_ms);
            END IF;
            answer := CASE WHEN holdkeeper.is_on_settings(call ->> 'op')
                THEN holdkeeper.configure(call, least(lock_wait_ms, 50), client_version)
                ELSE holdkeeper.apply(json_build_array(call), least(lock_wait_ms, 50), NULL, client_version) -> 0 END;
            IF answer ->> 'status' <> 'busy' THEN
                RETURN answer;
            END IF;
            found_locked := array_remove(found_locked || (answer ->> 'message'), NULL);
            RAISE SQLSTATE 'HK001';
        EXCEPTION
            WHEN SQLSTATE 'HK001' THEN NULL;
            WHEN lock_not_available THEN
                IF is_waiting THEN
                    RAISE;  -- the caller's own lock_timeout
                END IF;
                answer := holdkeeper.refusal('busy', NULL);
            -- PostgreSQL can pick a call that only stood in the queue between two others. A deadlock that keeps coming
            -- back is over a lock of the caller's, such as an advisory one.
            WHEN deadlock_detected THEN
                deadlocks := deadlocks + 1;
                IF has_other_locks OR deadlocks = 3 THEN
                    RAISE;
                END IF;
        END;
    END LOOP;
END $$;
