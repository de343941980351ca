-- The SQL API for callers outside a transaction. Each procedure makes one call and commits it as holdkeeper.submit
-- does, so the budget is free again while the call waits for the disk. They run with their caller's rights.

CREATE OR REPLACE PROCEDURE holdkeeper.commit_result(call json, INOUT result jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    ignored text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    result := holdkeeper.apply_one(call, NULL);
    ignored := set_config('synchronous_commit', 'off', true);
    COMMIT;
    -- This commits as the statement ends. At a COMMIT in here, statement_timeout could cut the wait for a standby
    -- short, and the call would still succeed.
    ignored := holdkeeper.flush(NULL);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_reserve(
    tenant text, amount numeric, ttl interval, reference text, also text[] DEFAULT '{}', metadata jsonb DEFAULT NULL,
    INOUT result jsonb DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object(
        'op', 'reserve', 'tenant', tenant, 'amount', amount, 'ttl_seconds', extract(epoch FROM ttl),
        'reference', reference, 'also', also, 'metadata', metadata), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_heartbeat(hold_id uuid, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object('op', 'heartbeat', 'hold_id', hold_id), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_progress(hold_id uuid, total numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object('op', 'progress', 'hold_id', hold_id, 'amount', total), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_resize(hold_id uuid, amount numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object('op', 'resize', 'hold_id', hold_id, 'amount', amount), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_settle(hold_id uuid, actual numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object('op', 'settle', 'hold_id', hold_id, 'amount', actual), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_release(
    hold_id uuid, reason text DEFAULT NULL, INOUT result jsonb DEFAULT NULL
)
LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object('op', 'release', 'hold_id', hold_id, 'note', reason), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_adjust(
    tenant text, amount numeric, reference text, note text DEFAULT NULL, also text[] DEFAULT '{}',
    metadata jsonb DEFAULT NULL, INOUT result jsonb DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(json_build_object(
        'op', 'adjust', 'tenant', tenant, 'amount', amount, 'reference', reference, 'note', note, 'also', also,
        'metadata', metadata), result);
END $$;
