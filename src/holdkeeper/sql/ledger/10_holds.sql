-- The rules of one hold: what it reserves, what it costs, and how it begins.

CREATE OR REPLACE FUNCTION holdkeeper.reserved(hold holdkeeper.hold) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN hold.state = 'held' THEN greatest(hold.estimated_usd - hold.charged, 0) ELSE 0 END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.net_cost(hold holdkeeper.hold) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT greatest(hold.charged - hold.given_back, 0) $$;

CREATE OR REPLACE FUNCTION holdkeeper.budgets_of(hold holdkeeper.hold) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT array_prepend(hold.tenant_id, hold.also) $$;

-- Whether its worker could have renewed its lease in time. A daemon overlooks stalls of up to 2 s, which can lapse a
-- very short lease, so that gets as long again.
CREATE OR REPLACE FUNCTION holdkeeper.had_chance_to_renew(hold holdkeeper.hold, renewable_before timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT hold.ttl_seconds IS NULL
        OR hold.expires_at < renewable_before - CASE WHEN hold.ttl_seconds < 5 THEN interval '2 s' ELSE '0' END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.is_covered(hold holdkeeper.hold, prefixes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT hold.idempotency_key ^@ ANY (prefixes) $$;

-- Whether any of the next holds that ticks would expire has a lease that its worker could still renew.
CREATE OR REPLACE FUNCTION holdkeeper.has_lapsed_leases() RETURNS boolean
LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    prefixes CONSTANT text[] := ARRAY(SELECT prefix FROM holdkeeper.policy);
    at CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    RETURN EXISTS (
        SELECT FROM (SELECT ttl_seconds FROM holdkeeper.hold
                     WHERE state = 'held' AND expires_at < at AND NOT holdkeeper.is_covered(hold, prefixes)
                     ORDER BY expires_at LIMIT 1000) next
        WHERE ttl_seconds IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.lease_end(ttl_seconds double precision, at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT at + make_interval(secs => ttl_seconds) $$;

-- A version 7 UUID. Ids that grow with time keep index inserts on pages that are already in memory.
CREATE OR REPLACE FUNCTION holdkeeper.new_id() RETURNS uuid
LANGUAGE sql VOLATILE AS $$
    SELECT (lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0')
            || '7' || right(gen_random_uuid()::text, 21))::uuid
$$;

CREATE OR REPLACE FUNCTION holdkeeper.new_hold(
    call holdkeeper.call, also text[], is_on_credit boolean, at timestamptz, OUT hold holdkeeper.hold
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
    hold.by_hand := false;
    hold.is_unused := true;
    hold.is_on_credit := is_on_credit;
END $$;
