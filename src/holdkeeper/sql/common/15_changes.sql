-- A change is one thing that has happened to money: a call's effect, an expiry, or a hold inserted by hand.
-- Each has an audit record, which waits in holdkeeper.audit_pending until it is sealed.

DROP TYPE IF EXISTS holdkeeper.change, holdkeeper.dated_amount CASCADE;
CREATE TYPE holdkeeper.dated_amount AS (at timestamptz, amount numeric);
CREATE TYPE holdkeeper.change AS (
    kind         text,     -- of its audit record, such as hold_settled; NULL once that is written
    op           text,     -- the call that made it
    actor        text,     -- NULL for an expiry
    policy       text,
    tick_id      text,
    budgets      text[],   -- that it counts against, the tenant first
    hold_id      uuid,
    hold_version integer,
    state        text,
    expires_at   timestamptz,
    reference    text,
    amount       numeric,  -- as the call stated it
    held_change  numeric,  -- these three are added to each of its budgets
    charge       numeric,
    cap_change   numeric,
    undone       holdkeeper.dated_amount[]  -- for a give-back, the earlier charges that it takes back
);

CREATE OR REPLACE FUNCTION holdkeeper.record_changes(changes holdkeeper.change[], at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.audit_pending (
        at, kind, actor, role, policy, tick_id, tenant_id, also, hold_id, state, expires_at, amount, held_change,
        charge)
    SELECT at, kind, actor, CASE WHEN actor IS NOT NULL THEN session_user END, policy, tick_id, budgets[1], budgets[2:],
           hold_id, state, expires_at, amount, held_change, charge
    FROM unnest(changes) WHERE kind IS NOT NULL;
    RETURN true;
END $$;

-- The fields of an audit record, its `extra`. This is their only statement: the sealer hashes it, and reports read
-- unsealed changes through it. Whoever uses it leaves out the fields that are null.
-- The hash needs the keys in sorted order, in nested objects too. A test holds this list to that.
CREATE OR REPLACE FUNCTION holdkeeper.record_fields(pending holdkeeper.audit_pending) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'actor', pending.actor,
        'also', nullif(pending.also, '{}'),
        'amount_usd', holdkeeper.amount_text(pending.amount),
        'budget', pending.budget,
        'charge_usd', holdkeeper.amount_text(pending.charge),
        'credit', pending.credit,
        'expired_hold_ids', pending.expired_hold_ids,
        'expires_at', holdkeeper.time_text(pending.expires_at),
        'held_change_usd', CASE WHEN pending.kind <> 'hold_expired'
                                THEN holdkeeper.amount_text(pending.held_change) END,
        'hold_id', pending.hold_id,
        'kind', 'ai.' || pending.kind,
        'policy', pending.policy,
        'prefix', pending.prefix,
        'refund_amount_usd', CASE WHEN pending.kind = 'hold_expired'
                                  THEN holdkeeper.amount_text(-pending.held_change) END,
        'role', pending.role,
        'state', pending.state,
        'tenant_id', pending.tenant_id,
        'tick_id', pending.tick_id)
$$;

CREATE OR REPLACE FUNCTION holdkeeper.nanoseconds(at timestamptz) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT (extract(epoch FROM at) * 1000000)::bigint * 1000 $$;

-- For reading: the records that are still to be sealed, as the chain will have them.
CREATE OR REPLACE VIEW holdkeeper.unsealed AS
SELECT id, hold_id, holdkeeper.nanoseconds(at) AS ts_ns,
       json_strip_nulls(holdkeeper.record_fields(pending))::jsonb AS extra
FROM holdkeeper.audit_pending pending;
