-- The rules of one hold: what it reserves, what it costs, and how each call changes it.

CREATE OR REPLACE FUNCTION holdkeeper.reserved(hold holdkeeper.hold) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN hold.state = 'held' THEN greatest(hold.estimated_usd - hold.charged, 0) ELSE 0 END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.net_cost(hold holdkeeper.hold) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT greatest(hold.charged - hold.given_back, 0) $$;

CREATE OR REPLACE FUNCTION holdkeeper.budgets_of(hold holdkeeper.hold) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT array_prepend(hold.tenant_id, hold.also) $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_renewable(hold holdkeeper.hold) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT hold.ttl_seconds IS NOT NULL $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_covered(hold holdkeeper.hold, prefixes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT hold.idempotency_key ^@ ANY (prefixes) $$;

CREATE OR REPLACE FUNCTION holdkeeper.lease_end(ttl_seconds double precision, at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT at + make_interval(secs => ttl_seconds) $$;

-- A version 7 UUID. Ids that grow with time keep index inserts on pages that are already in memory.
CREATE OR REPLACE FUNCTION holdkeeper.new_id() RETURNS uuid
LANGUAGE sql VOLATILE AS $$
    SELECT (lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0')
            || '7' || right(gen_random_uuid()::text, 21))::uuid
$$;

CREATE OR REPLACE FUNCTION holdkeeper.new_hold(
    call holdkeeper.call, also text[], at timestamptz, OUT hold holdkeeper.hold
) LANGUAGE plpgsql AS $$
BEGIN
    hold.id := coalesce(call.hold_id, holdkeeper.new_id());
    hold.tenant_id := call.tenant;
    hold.also := also;
    hold.idempotency_key := call.reference;
    hold.estimated_usd := call.amount;
    hold.charged := 0;
    hold.given_back := 0;
    hold.state := 'held';
    hold.created_at := at;
    hold.ttl_seconds := call.ttl_seconds;
    hold.expires_at := holdkeeper.lease_end(call.ttl_seconds, at);
    hold.first_amount := call.amount;
    hold.first_also := coalesce(call.also, '{}');
    hold.metadata := call.metadata;
    hold.version := 0;
    hold.by_hand := false;
END $$;

-- The table of hold states. It returns the hold as the call leaves it, with a new version if it changed, and the
-- kind of audit record that is due, if any. Budgets follow from the difference; see apply().
-- `budgets` are those that a reserve would count against now.
CREATE OR REPLACE FUNCTION holdkeeper.step(
    call holdkeeper.call, budgets text[], at timestamptz,
    INOUT hold holdkeeper.hold, OUT status text, OUT kind text, OUT message text
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    is_open CONSTANT boolean := hold.state = 'held';
    is_verdict CONSTANT boolean := call.seen_version IS NOT NULL;
BEGIN
    status := CASE
        WHEN is_verdict AND NOT is_open THEN 'already_closed'
        WHEN is_verdict AND hold.version <> call.seen_version THEN 'changed'
        WHEN NOT is_open AND call.op IN ('reserve', 'heartbeat', 'resize') THEN 'hold_closed'
        ELSE 'ok' END;
    IF status <> 'ok' THEN
        message := format('Hold %s is %s.', hold.id, hold.state);
        RETURN;
    END IF;

    CASE call.op
    WHEN 'settle' THEN
        IF hold.settled_at IS NOT NULL THEN
            status := 'replayed';
            IF call.amount <> hold.charged THEN
                status := 'conflict';
                message := format('Hold %s was settled at %s, not %s.', hold.id, hold.charged, call.amount);
            END IF;
            RETURN;
        END IF;
        kind := 'hold_settled';
        hold.charged := call.amount;
        hold.actual_usd := call.amount;
        IF NOT is_verdict THEN
            hold.settled_at := at;
        END IF;
        IF is_open THEN
            hold.state := 'reconciled';
            hold.reconciled_at := at;
        END IF;

    WHEN 'heartbeat' THEN
        NULL;

    WHEN 'progress' THEN
        IF hold.settled_at IS NULL AND call.amount > hold.charged THEN
            kind := 'hold_progressed';
            hold.charged := call.amount;
            hold.actual_usd := CASE WHEN hold.actual_usd IS NOT NULL THEN call.amount END;
        ELSIF NOT is_open THEN
            RETURN;
        END IF;

    WHEN 'release' THEN
        IF NOT is_open THEN
            status := CASE WHEN hold.state = 'refunded' THEN 'replayed' ELSE 'ok' END;
            RETURN;
        END IF;
        kind := 'hold_released';
        hold.state := 'refunded';
        hold.refunded_at := at;
        hold.refund_reason := coalesce(call.note, CASE WHEN is_verdict THEN 'policy' ELSE 'released' END);

    WHEN 'resize' THEN
        kind := CASE WHEN call.amount <> hold.estimated_usd THEN 'hold_resized' END;
        hold.estimated_usd := call.amount;

    WHEN 'refund' THEN
        message := CASE
            WHEN is_open THEN format('Hold %s is still open; settle or release it before a refund.', hold.id)
            WHEN call.amount > holdkeeper.net_cost(hold) THEN format(
                'Hold %s has %s left to refund, not %s.', hold.id, trim_scale(holdkeeper.net_cost(hold)), call.amount)
            END;
        IF message IS NOT NULL THEN
            status := 'conflict';
            RETURN;
        END IF;
        kind := CASE WHEN coalesce(call.amount, holdkeeper.net_cost(hold)) > 0 THEN 'hold_refunded' END;
        hold.given_back := hold.given_back + coalesce(call.amount, holdkeeper.net_cost(hold));

    WHEN 'reserve' THEN
        message := CASE
            WHEN call.amount <> hold.first_amount THEN format('for %s, not %s', hold.first_amount, call.amount)
            -- The same request is a replay even if the budgets' own links have changed since.
            WHEN NOT (hold.first_also @> coalesce(call.also, '{}') AND hold.first_also <@ coalesce(call.also, '{}'))
             AND NOT (holdkeeper.budgets_of(hold) @> budgets AND holdkeeper.budgets_of(hold) <@ budgets)
                THEN 'against other budgets'
            WHEN call.exclusive AND call.hold_id <> hold.id THEN 'by another caller, and it is still open'
            END;
        IF message IS NOT NULL THEN
            status := 'conflict';
            message := format(
                'Reference %s already names hold %s, taken %s.', to_json(call.reference), hold.id, message);
            RETURN;
        END IF;
        -- A client that retries after a lost reply finds the id that it chose, and gets its first result.
        status := CASE WHEN call.hold_id = hold.id THEN 'ok' ELSE 'replayed' END;
    END CASE;

    IF is_open AND call.op IN ('reserve', 'heartbeat', 'progress') THEN
        hold.expires_at := coalesce(holdkeeper.lease_end(hold.ttl_seconds, at), hold.expires_at);
    END IF;
    hold.version := hold.version + 1;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.answer(
    status text, hold holdkeeper.hold, at timestamptz, message text DEFAULT NULL, balance jsonb DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    result holdkeeper.result;
BEGIN
    result.status := status;
    result.hold_id := hold.id;
    result.tenant := hold.tenant_id;
    result.also := hold.also;
    result.reference := hold.idempotency_key;
    result.amount := hold.estimated_usd;
    result.charged := hold.charged;
    result.state := hold.state;
    result.held_at := hold.created_at;
    result.expires_at := hold.expires_at;
    result.settled_at := coalesce(hold.settled_at, hold.reconciled_at);
    result.refund_reason := hold.refund_reason;
    result.metadata := hold.metadata;
    result.ttl_seconds := hold.ttl_seconds;
    result.at := at;
    result.message := message;
    result.balance := balance;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.refusal(status text, message text) RETURNS holdkeeper.result
LANGUAGE sql IMMUTABLE AS $$ SELECT holdkeeper.answer(status, NULL, NULL, message) $$;

-- For reading. Its first columns are those of a call's result.
CREATE OR REPLACE VIEW holdkeeper.holds AS
SELECT id AS hold_id, tenant_id AS tenant, also, idempotency_key AS reference, estimated_usd AS amount, charged, state,
       created_at AS held_at, expires_at, coalesce(settled_at, reconciled_at) AS settled_at, refund_reason, metadata,
       ttl_seconds, (SELECT holdkeeper.clock()) AS at,
       holdkeeper.reserved(hold) AS reserved, holdkeeper.net_cost(hold) AS net_cost, version,
       (SELECT prefix FROM holdkeeper.policy WHERE holdkeeper.is_covered(hold, ARRAY[prefix])
        ORDER BY length(prefix) DESC LIMIT 1) AS covered_by
FROM holdkeeper.hold hold;
