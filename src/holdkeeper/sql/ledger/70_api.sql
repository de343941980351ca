-- The SQL API. A refusal is a status in the result, so it leaves the caller's transaction usable.

-- These functions are part of the schema, so they state no version.
CREATE OR REPLACE FUNCTION holdkeeper.result_of(call json) RETURNS holdkeeper.result
LANGUAGE sql AS $$ SELECT json_populate_record(NULL::holdkeeper.result, holdkeeper.apply_one(call, NULL)) $$;

CREATE OR REPLACE FUNCTION holdkeeper.reserve(
    tenant text, amount numeric, ttl interval, reference text, also text[] DEFAULT '{}', metadata jsonb DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object(
        'op', 'reserve', 'tenant', tenant, 'amount', amount, 'ttl_seconds', extract(epoch FROM ttl),
        'reference', reference, 'also', also, 'metadata', metadata));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.heartbeat(hold_id uuid) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object('op', 'heartbeat', 'hold_id', hold_id));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.progress(hold_id uuid, total numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object('op', 'progress', 'hold_id', hold_id, 'amount', total));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.resize(hold_id uuid, amount numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object('op', 'resize', 'hold_id', hold_id, 'amount', amount));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.settle(hold_id uuid, actual numeric) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object('op', 'settle', 'hold_id', hold_id, 'amount', actual));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.release(hold_id uuid, reason text DEFAULT NULL) RETURNS holdkeeper.result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN holdkeeper.result_of(json_build_object('op', 'release', 'hold_id', hold_id, 'note', reason));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.balance(
    tenant text, OUT status text, OUT cap numeric, OUT spent numeric, OUT held numeric, OUT available numeric,
    OUT period_start timestamptz, OUT resets_at timestamptz, OUT message text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    answer CONSTANT json := holdkeeper.balance_of(tenant);
BEGIN
    SELECT answer ->> 'status', answer ->> 'message', figures.*
    INTO status, message, cap, spent, held, available, period_start, resets_at
    FROM json_to_record(coalesce(answer -> 'balance', '{}')) figures(
        cap numeric, spent numeric, held numeric, available numeric, period_start timestamptz, resets_at timestamptz);
END $$;

-- These two read one hold for a role that may not list them.
CREATE OR REPLACE FUNCTION holdkeeper.get(id uuid) RETURNS holdkeeper.result
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result holdkeeper.result;
BEGIN
    SELECT 'ok', hold_id, tenant, also, reference, amount, charged, state, held_at, expires_at, settled_at,
           refund_reason, metadata, ttl_seconds, at
    INTO result FROM holdkeeper.holds WHERE hold_id = id;
    IF NOT FOUND THEN
        result.status := 'unknown_hold';
        result.message := 'There is no such hold.';
    END IF;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.find(tenant text, reference text) RETURNS holdkeeper.result
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN holdkeeper.get((SELECT hold_id FROM holdkeeper.holds
                           WHERE (holds.reference, holds.tenant) = (find.reference, find.tenant)));
END $$;
