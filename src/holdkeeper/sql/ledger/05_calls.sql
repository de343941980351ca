-- The rules about money start here. A call is what a caller asks for; 65_apply.sql shows the way that it takes.

DROP TYPE IF EXISTS holdkeeper.call CASCADE;
CREATE TYPE holdkeeper.call AS (
    op           text,
    hold_id      uuid,              -- for a reserve, the id that a new hold gets
    tenant       text,
    reference    text,
    amount       numeric,
    ttl_seconds  double precision,
    also         text[],
    metadata     jsonb,
    note         text,
    terms        jsonb,             -- of a grant of credit; for an adjustment, the `prefixes` of its key
    exclusive    boolean,           -- a reserve that must not join another caller's hold
    after_work   boolean,           -- for work that ran unreserved: the reserve of 0 that gets it a hold, and its costs
    not_after    double precision,  -- see is_late()
    actor        text,
    policy       text,
    seen_version integer,           -- makes a settle or a release a policy's verdict
    -- The ledger fills in the rest.
    problem      text,              -- why its input is refused
    target       uuid               -- the hold that it is about, unless it makes one
);

-- The other calls name a hold by its id.
CREATE OR REPLACE FUNCTION holdkeeper.names_tenant(call holdkeeper.call) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT call.op IN ('reserve', 'withdraw', 'adjust', 'grant') $$;

-- These find their hold by its tenant and reference. There may be none.
CREATE OR REPLACE FUNCTION holdkeeper.names_reference(call holdkeeper.call) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT call.op IN ('reserve', 'withdraw') $$;

-- It needs no room, and no budget that exists.
CREATE OR REPLACE FUNCTION holdkeeper.is_late_reserve(call holdkeeper.call) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT call.op = 'reserve' AND call.after_work IS TRUE $$;

-- A receipt row is how a repeat is recognised. A reserve needs none, since its hold has the reference. Nor does a
-- settle, which finds `settled_at` set, or progress, whose total is cumulative.
CREATE OR REPLACE FUNCTION holdkeeper.has_receipt(call holdkeeper.call) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT call.reference IS NOT NULL AND NOT holdkeeper.names_reference(call) $$;

-- An attempt that the network held back could undo a later call, or apply after its retry was refused. So it names the
-- time at which its caller gives up, and is not applied after that. Callers wait in real time, so this is not clock().
CREATE OR REPLACE FUNCTION holdkeeper.is_late(not_after double precision) RETURNS boolean
LANGUAGE sql VOLATILE AS $$ SELECT clock_timestamp() > to_timestamp(not_after) $$;
