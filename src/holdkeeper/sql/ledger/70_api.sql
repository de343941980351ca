-- The ways in. A refusal is a status in the result, so it leaves the caller's transaction usable.

-- Applies a batch of calls, and returns one row for each, in order.
-- `client_version` is the schema version that the caller was written for; a caller of version 1 states none. An older
-- client could mistake a newer status for a success, and may have connected before the upgrade, so each call checks.
CREATE OR REPLACE FUNCTION holdkeeper.apply(
    batch json, lock_wait_ms integer, wait_for text DEFAULT NULL, client_version integer DEFAULT 1
) RETURNS SETOF holdkeeper.result LANGUAGE plpgsql AS $$
BEGIN
    -- A migration locks this table, so the call waits for it here, before any of the logic that it replaces has begun.
    IF client_version < (SELECT oldest_client FROM holdkeeper.installation WHERE only_row) THEN
        RAISE 'a newer release has migrated this database; upgrade holdkeeper';
    END IF;
    RETURN QUERY SELECT * FROM holdkeeper.apply_calls(batch, lock_wait_ms, wait_for);
END $$;

-- One call in the caller's transaction, waiting for its locks. The functions below are part of the schema, so they
-- give no version.
CREATE OR REPLACE FUNCTION holdkeeper.apply_one(call json, client_version integer DEFAULT 1) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
DECLARE
    result holdkeeper.result;
BEGIN
    LOOP
        SELECT * INTO STRICT result FROM holdkeeper.apply(json_build_array(call), NULL, NULL, client_version);
        -- Busy here means that a link or a row appeared while the call waited.
        EXIT WHEN result.status <> 'busy';
    END LOOP;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.reserve(
    tenant text, amount numeric, ttl interval, reference text, also text[] DEFAULT '{}', metadata jsonb DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object(
        'op', 'reserve', 'tenant', tenant, 'amount', amount, 'ttl_seconds', extract(epoch FROM ttl),
        'reference', reference, 'also', also, 'metadata', metadata), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.heartbeat(hold_id uuid) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object('op', 'heartbeat', 'hold_id', hold_id), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.progress(hold_id uuid, total numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object('op', 'progress', 'hold_id', hold_id, 'amount', total), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.resize(hold_id uuid, amount numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object('op', 'resize', 'hold_id', hold_id, 'amount', amount), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.settle(hold_id uuid, actual numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object('op', 'settle', 'hold_id', hold_id, 'amount', actual), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.release(hold_id uuid, reason text DEFAULT NULL) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.apply_one(json_build_object('op', 'release', 'hold_id', hold_id, 'note', reason), NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.balance(
    tenant text, OUT status text, OUT cap numeric, OUT spent numeric, OUT held numeric, OUT available numeric,
    OUT period_start timestamptz, OUT resets_at timestamptz, OUT message text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT 'ok', b.cap, b.spent, b.held, b.available, b.period_start, b.resets_at
    INTO status, cap, spent, held, available, period_start, resets_at
    FROM holdkeeper.budgets b WHERE b.tenant = balance.tenant;
    IF NOT FOUND THEN
        message := holdkeeper.name_problem('tenant', tenant);
        status := CASE WHEN message IS NULL THEN 'unknown_tenant' ELSE 'invalid_input' END;
        message := coalesce(message, (holdkeeper.unknown_tenant(tenant)).message);
    END IF;
END $$;
