-- The table of hold states: how each call changes a hold that exists. Budgets follow from the difference that it makes.

DROP TYPE IF EXISTS holdkeeper.effect CASCADE;
CREATE TYPE holdkeeper.effect AS (
    status  text,
    message text,
    kind    text,            -- of the audit record that is due, if any
    hold    holdkeeper.hold  -- as the call leaves it, or NULL if there is nothing to store
);

CREATE OR REPLACE FUNCTION holdkeeper.unchanged(status text, message text DEFAULT NULL) RETURNS holdkeeper.effect
LANGUAGE sql IMMUTABLE AS $$ SELECT ROW(status, message, NULL, NULL)::holdkeeper.effect $$;

CREATE OR REPLACE FUNCTION holdkeeper.changed(hold holdkeeper.hold, kind text, status text DEFAULT 'ok')
RETURNS holdkeeper.effect LANGUAGE sql IMMUTABLE AS $$ SELECT ROW(status, NULL, kind, hold)::holdkeeper.effect $$;

-- The reference that a withdrawn hold has in place of its own.
CREATE OR REPLACE FUNCTION holdkeeper.cancelled_reference(hold holdkeeper.hold) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT 'cancelled:' || hold.id $$;

-- A closed hold takes the cost of unreserved work, unless it has given up the reference that guards that cost.
CREATE OR REPLACE FUNCTION holdkeeper.refuses_once_closed(call holdkeeper.call, hold holdkeeper.hold) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN call.op IN ('heartbeat', 'resize') THEN true
                WHEN call.after_work THEN hold.idempotency_key = holdkeeper.cancelled_reference(hold)
                ELSE call.op = 'reserve' END
$$;

-- `budgets` are those that a reserve would count against now.
CREATE OR REPLACE FUNCTION holdkeeper.step(call holdkeeper.call, hold holdkeeper.hold, budgets text[], at timestamptz)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (hold.state <> 'held' AND holdkeeper.refuses_once_closed(call, hold))
       OR (call.seen_version IS NOT NULL AND (hold.state <> 'held' OR hold.version <> call.seen_version)) THEN
        RETURN holdkeeper.unchanged(
            CASE WHEN call.seen_version IS NULL THEN 'hold_closed' WHEN hold.state = 'held' THEN 'changed'
                 ELSE 'already_closed' END,
            format('Hold %s is %s.', hold.id, hold.state));
    END IF;

    -- Unreserved work is no use of the hold: it would not release one that another caller took.
    hold.is_unused := hold.is_unused AND (
        call.after_work IS TRUE OR (holdkeeper.names_reference(call) AND call.hold_id IS NOT DISTINCT FROM hold.id));
    CASE call.op
    WHEN 'settle' THEN RETURN holdkeeper.step_settle(call, hold, at);
    WHEN 'heartbeat' THEN RETURN holdkeeper.changed(holdkeeper.renewed(hold, at), NULL);
    WHEN 'progress' THEN RETURN holdkeeper.step_progress(call, hold, at);
    WHEN 'release' THEN RETURN holdkeeper.step_release(call, hold, at);
    WHEN 'resize' THEN RETURN holdkeeper.step_resize(call, hold);
    WHEN 'refund' THEN RETURN holdkeeper.step_refund(call, hold);
    WHEN 'reserve' THEN RETURN holdkeeper.step_reserve_again(call, hold, budgets, at);
    WHEN 'withdraw' THEN RETURN holdkeeper.step_withdraw(call, hold, at);
    END CASE;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.renewed(INOUT hold holdkeeper.hold, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF hold.state = 'held' AND hold.ttl_seconds IS NOT NULL THEN
        hold.expires_at := holdkeeper.lease_end(hold.ttl_seconds, at);
    END IF;
END $$;

-- A policy's figure leaves `settled_at` unset, so that the worker's own settle can still correct it.
CREATE OR REPLACE FUNCTION holdkeeper.step_settle(call holdkeeper.call, hold holdkeeper.hold, at timestamptz)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF hold.settled_at IS NOT NULL THEN
        RETURN CASE WHEN call.amount = hold.charged THEN holdkeeper.unchanged('replayed')
                    ELSE holdkeeper.unchanged('conflict', format(
                        'Hold %s was settled at %s, not %s.', hold.id, hold.charged, call.amount)) END;
    END IF;
    hold.charged := call.amount;
    hold.actual_usd := call.amount;
    hold.settled_at := CASE WHEN call.seen_version IS NULL THEN at END;
    IF hold.state = 'held' THEN
        hold.state := 'reconciled';
        hold.reconciled_at := at;
    END IF;
    RETURN holdkeeper.changed(hold, 'hold_settled');
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.step_progress(call holdkeeper.call, hold holdkeeper.hold, at timestamptz)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF hold.settled_at IS NULL AND call.amount > hold.charged THEN
        hold.charged := call.amount;
        hold.actual_usd := CASE WHEN hold.actual_usd IS NOT NULL THEN call.amount END;
        RETURN holdkeeper.changed(holdkeeper.renewed(hold, at), 'hold_progressed');
    ELSIF hold.state = 'held' THEN
        RETURN holdkeeper.changed(holdkeeper.renewed(hold, at), NULL);
    END IF;
    RETURN holdkeeper.unchanged('ok');
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.step_release(call holdkeeper.call, hold holdkeeper.hold, at timestamptz)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF hold.state <> 'held' THEN
        RETURN holdkeeper.unchanged(CASE WHEN hold.state = 'refunded' THEN 'replayed' ELSE 'ok' END);
    END IF;
    hold.state := 'refunded';
    hold.refunded_at := at;
    hold.refund_reason := coalesce(call.note, CASE WHEN call.seen_version IS NULL THEN 'released' ELSE 'policy' END);
    RETURN holdkeeper.changed(hold, 'hold_released');
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.step_resize(call holdkeeper.call, hold holdkeeper.hold)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
DECLARE
    kind CONSTANT text := CASE WHEN call.amount <> hold.estimated_usd THEN 'hold_resized' END;
BEGIN
    hold.estimated_usd := call.amount;
    RETURN holdkeeper.changed(hold, kind);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.step_refund(call holdkeeper.call, hold holdkeeper.hold)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
DECLARE
    refundable CONSTANT numeric := holdkeeper.net_cost(hold);
    amount CONSTANT numeric := coalesce(call.amount, refundable);
BEGIN
    IF hold.state = 'held' THEN
        RETURN holdkeeper.unchanged('conflict', format(
            'Hold %s is still open; settle or release it before a refund.', hold.id));
    ELSIF amount > refundable THEN
        RETURN holdkeeper.unchanged('conflict', format(
            'Hold %s has %s left to refund, not %s.', hold.id, trim_scale(refundable), amount));
    END IF;
    hold.given_back := hold.given_back + amount;
    RETURN holdkeeper.changed(hold, CASE WHEN amount > 0 THEN 'hold_refunded' END);
END $$;

-- A reserve whose reference names an open hold, or after unreserved work any hold.
CREATE OR REPLACE FUNCTION holdkeeper.step_reserve_again(
    call holdkeeper.call, hold holdkeeper.hold, budgets text[], at timestamptz
) RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- A client that retries after a lost reply finds the id that it chose, and gets its first result.
    is_own CONSTANT boolean := call.hold_id IS NOT DISTINCT FROM hold.id;
    difference CONSTANT text := CASE
        WHEN call.amount <> hold.first_amount THEN format('for %s, not %s', hold.first_amount, call.amount)
        -- The same request is a replay even if the budgets' own links have changed since.
        WHEN NOT (hold.first_also @> coalesce(call.also, '{}') AND hold.first_also <@ coalesce(call.also, '{}'))
         AND NOT (holdkeeper.budgets_of(hold) @> budgets AND holdkeeper.budgets_of(hold) <@ budgets)
            THEN 'against other budgets'
        WHEN call.exclusive AND NOT is_own THEN 'by another caller, and it is still open'
        END;
BEGIN
    IF call.after_work THEN  -- its cost goes on whichever hold has the reference
        RETURN holdkeeper.unchanged('replayed');
    ELSIF difference IS NOT NULL THEN
        RETURN holdkeeper.unchanged('conflict', format(
            'Reference %s already names hold %s, taken %s.', to_json(call.reference), hold.id, difference));
    END IF;
    RETURN holdkeeper.changed(holdkeeper.renewed(hold, at), NULL, CASE WHEN is_own THEN 'ok' ELSE 'replayed' END);
END $$;

-- The caller of a reserve went away before its answer. Unless another has used the hold since, it is released, and it
-- gives up its reference, so that a repeat of the reserve takes a fresh hold. It keeps the reference if a repeat that
-- ran unreserved has put its cost there.
CREATE OR REPLACE FUNCTION holdkeeper.step_withdraw(call holdkeeper.call, hold holdkeeper.hold, at timestamptz)
RETURNS holdkeeper.effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT hold.is_unused THEN
        RETURN holdkeeper.unchanged('ok');
    END IF;
    hold.is_unused := false;
    IF hold.charged = 0 AND hold.settled_at IS NULL THEN
        hold.idempotency_key := holdkeeper.cancelled_reference(hold);
    END IF;
    call.note := 'cancelled';
    RETURN CASE WHEN hold.state = 'held' THEN holdkeeper.step_release(call, hold, at)
                ELSE holdkeeper.changed(hold, NULL) END;
END $$;
