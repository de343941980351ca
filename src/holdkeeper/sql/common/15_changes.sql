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

CREATE OR REPLACE FUNCTION holdkeeper.record_change(change holdkeeper.change, at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.audit_pending (
        at, kind, actor, role, policy, tick_id, tenant_id, also, hold_id, state, expires_at, amount, held_change,
        charge)
    VALUES (at, change.kind, change.actor, CASE WHEN change.actor IS NOT NULL THEN session_user END, change.policy,
            change.tick_id, change.budgets[1], change.budgets[2:], change.hold_id, change.state, change.expires_at,
            change.amount, change.held_change, change.charge);
    RETURN true;
END $$;

-- The fields of an audit record, its `extra`, as the exact text that is hashed. This is their only statement: reports
-- read unsealed changes through it too. A field that is NULL drops out with its key.
-- The hash needs the keys in sorted order, in nested objects too. A test holds this list to that.
CREATE OR REPLACE FUNCTION holdkeeper.record_fields(pending holdkeeper.audit_pending) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT '{' || concat_ws(',',
        '"actor":' || to_json(pending.actor)::text,
        '"also":' || to_json(nullif(pending.also, '{}'))::text,
        '"amount_usd":"' || holdkeeper.amount_text(pending.amount) || '"',
        '"budget":' || json_strip_nulls(pending.budget)::text,
        '"charge_usd":"' || holdkeeper.amount_text(pending.charge) || '"',
        '"checkpoint":' || json_strip_nulls(pending.checkpoint)::text,
        '"credit":' || json_strip_nulls(pending.credit)::text,
        '"expired_hold_ids":' || to_json(pending.expired_hold_ids)::text,
        '"expires_at":"' || holdkeeper.time_text(pending.expires_at) || '"',
        CASE WHEN pending.kind <> 'hold_expired'
             THEN '"held_change_usd":"' || holdkeeper.amount_text(pending.held_change) || '"' END,
        '"hold_id":"' || pending.hold_id::text || '"',
        '"key":' || json_strip_nulls(pending.key)::text,
        '"kind":"ai.' || pending.kind || '"',
        '"policy":' || to_json(pending.policy)::text,
        '"prefix":' || to_json(pending.prefix)::text,
        CASE WHEN pending.kind = 'hold_expired'
             THEN '"refund_amount_usd":"' || holdkeeper.amount_text(-pending.held_change) || '"' END,
        '"role":' || to_json(pending.role)::text,
        '"state":' || to_json(pending.state)::text,
        '"tenant_id":' || to_json(pending.tenant_id)::text,
        '"tick_id":' || to_json(pending.tick_id)::text) || '}'
$$;

CREATE OR REPLACE FUNCTION holdkeeper.nanoseconds(at timestamptz) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT (extract(epoch FROM at) * 1000000)::bigint * 1000 $$;

-- For reading: the records that are still to be sealed, as the chain will have them. The table's file never shrinks, so
-- the condition, which every row meets, lets a query use the index instead of reading all of its empty pages.
CREATE OR REPLACE VIEW holdkeeper.unsealed AS
SELECT id, hold_id, holdkeeper.nanoseconds(at) AS ts_ns, holdkeeper.record_fields(pending)::jsonb AS extra
FROM holdkeeper.audit_pending pending WHERE id > 0;

-- Those that pruning has carried over, then the chain, then those. `place` gives their order.
CREATE OR REPLACE VIEW holdkeeper.every_record AS
SELECT seq AS place, ts_ns, extra FROM holdkeeper.carried_record
UNION ALL SELECT seq, ts_ns, extra FROM holdkeeper.audit
UNION ALL SELECT (SELECT seq FROM holdkeeper.chain_head) + id, ts_ns, extra FROM holdkeeper.unsealed;
