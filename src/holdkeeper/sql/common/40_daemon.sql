-- What daemons record of themselves, for `status` and for each other.
-- Each wait for a lock ends before the daemon's own deadline, or every retry would leave a waiting backend behind.

-- A durable write: it proves that workers could renew their leases just now. Returns the database's time.
CREATE OR REPLACE FUNCTION holdkeeper.touch_daemon(
    daemon_id uuid, host text, pid integer, tick_seconds double precision,
    last_tick_id text, consecutive_failures integer, last_error text
) RETURNS timestamptz LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    PERFORM holdkeeper.commit_durably();
    INSERT INTO holdkeeper.daemon AS known
        (id, host, pid, tick_seconds, started_at, seen_at, last_tick_id, last_tick_at, consecutive_failures, last_error)
    VALUES (daemon_id, host, pid, tick_seconds, at, at, last_tick_id,
            CASE WHEN last_tick_id IS NOT NULL THEN at END, consecutive_failures, last_error)
    ON CONFLICT (id) DO UPDATE SET
        seen_at = at,
        last_tick_id = excluded.last_tick_id,
        last_tick_at = CASE WHEN excluded.last_tick_id = known.last_tick_id THEN known.last_tick_at
                            ELSE excluded.last_tick_at END,
        consecutive_failures = excluded.consecutive_failures,
        last_error = excluded.last_error;
    RETURN at;
END $$;

-- Also forgets the daemons that were killed long ago.
CREATE OR REPLACE FUNCTION holdkeeper.forget_daemon(daemon_id uuid) RETURNS void
LANGUAGE sql SET lock_timeout = '500ms' AS $$
    DELETE FROM holdkeeper.daemon WHERE id = daemon_id OR seen_at < holdkeeper.clock() - interval '1 day';
    UPDATE holdkeeper.relay SET relayer = NULL WHERE relayer = daemon_id;
$$;

-- Takes or renews the right to relay, which one daemon has at a time, and records how far that daemon has got.
-- Returns the position to go on from, or NULL while another daemon has the right.
CREATE OR REPLACE FUNCTION holdkeeper.lease_relay(
    daemon_id uuid, lease_seconds double precision, delivered bigint, error text
) RETURNS bigint LANGUAGE sql SET lock_timeout = '2s' AS $$
    UPDATE holdkeeper.relay SET
        relayer = daemon_id,
        leased_until = holdkeeper.clock() + lease_seconds * interval '1 s',
        position = greatest(position, delivered),
        advanced_at = CASE WHEN delivered > position OR leased_until IS NULL THEN holdkeeper.clock()
                           ELSE advanced_at END,
        last_error = error
    WHERE relayer IS NULL OR relayer = daemon_id OR leased_until < holdkeeper.clock()
    RETURNING position
$$;

-- For a daemon that was told to relay nothing: unless another one is relaying, the relay is no longer in use.
-- `advanced_at` tells a relay that was turned off from one that no daemon has started yet.
CREATE OR REPLACE FUNCTION holdkeeper.retire_relay() RETURNS void
LANGUAGE sql SET lock_timeout = '2s' AS $$
    UPDATE holdkeeper.relay SET relayer = NULL, leased_until = NULL, last_error = NULL, advanced_at = holdkeeper.clock()
    WHERE (leased_until IS NOT NULL OR advanced_at IS NULL) AND (relayer IS NULL OR leased_until < holdkeeper.clock())
$$;
