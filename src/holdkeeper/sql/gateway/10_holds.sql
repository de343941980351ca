-- What the sweeper needs to know of a hold, on a gateway's table. The argument is not typed as that table's row,
-- so that nothing here stands in the way of the gateway's own migrations.

CREATE OR REPLACE FUNCTION holdkeeper.reserved(hold anyelement) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT hold.estimated_usd::numeric $$;

CREATE OR REPLACE FUNCTION holdkeeper.budgets_of(hold anyelement) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT ARRAY[hold.tenant_id::text] $$;

CREATE OR REPLACE FUNCTION holdkeeper.had_chance_to_renew(hold anyelement, renewable_before timestamptz)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$ SELECT true $$;  -- its holds are never renewed

CREATE OR REPLACE FUNCTION holdkeeper.is_covered(hold anyelement, prefixes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT false $$;

-- The gateway keeps its own totals, so an expiry is only recorded.
CREATE OR REPLACE FUNCTION holdkeeper.post_expiry(change holdkeeper.change, at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF has_table_privilege('holdkeeper.audit_pending'::regclass, 'INSERT') THEN
        RETURN holdkeeper.record_change(change, at);
    END IF;
    RETURN holdkeeper.record_callers_expiry(
        change.hold_id, change.budgets[1], change.held_change, change.expires_at, change.tick_id);
END $$;

-- The owner may be unable to see this hold, so the caller's word must do. That is taken only from a caller that can
-- change every hold, which could get the same record by editing a hold and having it expired.
CREATE OR REPLACE FUNCTION holdkeeper.record_callers_expiry(
    hold_id uuid, tenant text, held_change numeric, expires_at timestamptz, tick_id text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    at CONSTANT timestamptz := holdkeeper.clock();
    change holdkeeper.change;
BEGIN
    IF (holdkeeper.caller_can_change_every_hold() AND hold_id IS NOT NULL AND expires_at < at) IS NOT TRUE THEN
        RAISE insufficient_privilege
            USING MESSAGE = 'only a BYPASSRLS role that can update holds may record the expiry of a lapsed one';
    END IF;
    change.kind := 'hold_expired';
    change.hold_id := hold_id;
    change.budgets := ARRAY[tenant];
    change.held_change := held_change;
    change.expires_at := expires_at;
    change.tick_id := tick_id;
    RETURN holdkeeper.record_change(change, at);
END $$;
