-- The SQL API for callers outside a transaction. Each procedure makes one call and commits it as holdkeeper.submit does,
-- so the budget is free again while the call waits for the disk. They run with their caller's rights.

CREATE OR REPLACE PROCEDURE holdkeeper.commit_result(done holdkeeper.result, INOUT result jsonb)
LANGUAGE plpgsql AS $$
BEGIN
    result := to_jsonb(done) || jsonb_build_object('amount', done.amount::text, 'charged', done.charged::text);
    SET LOCAL synchronous_commit = off;
    COMMIT;
    PERFORM holdkeeper.flush(NULL);
    COMMIT;
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_reserve(
    tenant text, amount numeric, ttl interval, reference text, also text[] DEFAULT '{}', metadata jsonb DEFAULT NULL,
    INOUT result jsonb DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    CALL holdkeeper.commit_result(holdkeeper.reserve(tenant, amount, ttl, reference, also, metadata), result);
END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_heartbeat(hold_id uuid, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$ BEGIN CALL holdkeeper.commit_result(holdkeeper.heartbeat(hold_id), result); END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_progress(hold_id uuid, total numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$ BEGIN CALL holdkeeper.commit_result(holdkeeper.progress(hold_id, total), result); END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_resize(hold_id uuid, amount numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$ BEGIN CALL holdkeeper.commit_result(holdkeeper.resize(hold_id, amount), result); END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_settle(hold_id uuid, actual numeric, INOUT result jsonb DEFAULT NULL)
LANGUAGE plpgsql AS $$ BEGIN CALL holdkeeper.commit_result(holdkeeper.settle(hold_id, actual), result); END $$;

CREATE OR REPLACE PROCEDURE holdkeeper.commit_release(
    hold_id uuid, reason text DEFAULT NULL, INOUT result jsonb DEFAULT NULL
) LANGUAGE plpgsql AS $$ BEGIN CALL holdkeeper.commit_result(holdkeeper.release(hold_id, reason), result); END $$;
