-- The limits on input. Each function gives the sentence that refuses a value, or NULL.

CREATE OR REPLACE FUNCTION holdkeeper.rounded(amount numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale(round(amount, 12)) $$;

CREATE OR REPLACE FUNCTION holdkeeper.amount_problem(name text, amount numeric, signed boolean DEFAULT false)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN amount IS NULL THEN name || ' is required.'
        -- NaN sorts above every number.
        WHEN abs(amount) >= 999999999999999.9999999999995 THEN name || ' must be a finite number below 10^15.'
        WHEN amount < 0 AND NOT signed THEN name || ' must not be negative.'
    END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.name_problem(name text, value text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN coalesce(length(value), 0) NOT BETWEEN 1 AND 255 THEN name || ' must be 1 to 255 characters.' END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.count_problem(budgets bigint) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN budgets > 8 THEN
        'A hold can count against at most 8 budgets, its tenant and all that `also` reaches; this would be '
        || budgets::text || '.' END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.also_problem(also text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF array_ndims(also) > 1 THEN
        RETURN 'also must be a flat list of tenants.';
    END IF;
    RETURN (SELECT coalesce(min(holdkeeper.name_problem('a tenant in also', name)),
                            holdkeeper.count_problem(count(DISTINCT name)))
            FROM unnest(also) name);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.metadata_problem(metadata jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE
        WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object.'
        WHEN metadata @? 'strict $.**{32} ? (@.type() == "object" || @.type() == "array")'
            THEN 'metadata must be at most 32 levels deep.'
        -- Python, for one, could not read it back.
        WHEN metadata @? 'strict $.** ? (@.type() == "number" && @.abs() >= 1e4000)'
            THEN 'metadata must have no number of over 4,000 digits.'
        WHEN octet_length(metadata::text) > 16384 THEN 'metadata must be at most 16 KiB as JSON.'
    END;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.call_problem(call holdkeeper.call) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF call.op = 'reserve' THEN
        RETURN coalesce(
            holdkeeper.name_problem('tenant', call.tenant),
            holdkeeper.name_problem('reference', call.reference),
            holdkeeper.amount_problem('amount', call.amount),
            CASE WHEN call.ttl_seconds NOT BETWEEN 1 AND 2592000 THEN 'ttl must be from 1 second to 30 days.' END,
            CASE WHEN call.also <> '{}' THEN holdkeeper.also_problem(call.also) END,
            CASE WHEN call.metadata IS NOT NULL THEN holdkeeper.metadata_problem(call.metadata) END);
    ELSIF octet_length(call.note) > 16384 THEN
        RETURN 'a note or a reason must be at most 16 KiB.';
    ELSIF call.op IN ('grant', 'adjust') THEN
        RETURN coalesce(
            holdkeeper.name_problem('tenant', call.tenant),
            holdkeeper.name_problem('reference', call.reference),
            holdkeeper.amount_problem('amount', call.amount, signed => true),
            CASE WHEN call.hold_id IS NOT NULL THEN call.op || ' takes no hold.' END,
            CASE WHEN call.also <> '{}' THEN holdkeeper.also_problem(call.also) END,
            CASE WHEN call.metadata IS NOT NULL THEN holdkeeper.metadata_problem(call.metadata) END);
    ELSIF call.hold_id IS NULL THEN
        RETURN 'hold_id is required.';
    ELSIF call.reference IS NOT NULL AND call.op IN ('settle', 'progress', 'release', 'heartbeat') THEN
        RETURN call.op || ' takes no reference.';  -- its charge has the hold's
    END IF;
    CASE call.op
    WHEN 'settle' THEN RETURN holdkeeper.amount_problem('actual', call.amount);
    WHEN 'heartbeat', 'release'
        THEN RETURN CASE WHEN call.amount IS NOT NULL THEN call.op || ' takes no amount.' END;
    WHEN 'progress' THEN RETURN holdkeeper.amount_problem('total', call.amount);
    WHEN 'withdraw' THEN RETURN coalesce(
        holdkeeper.name_problem('tenant', call.tenant), holdkeeper.name_problem('reference', call.reference),
        CASE WHEN call.amount IS NOT NULL THEN 'withdraw takes no amount.' END);
    WHEN 'resize' THEN RETURN holdkeeper.amount_problem('amount', call.amount);
    WHEN 'refund' THEN RETURN coalesce(
        holdkeeper.name_problem('reference', call.reference),
        holdkeeper.amount_problem('amount', coalesce(call.amount, 0)));
    ELSE RETURN 'op must name a ledger call.';
    END CASE;
END $$;

-- PostgreSQL also takes abbreviations, which ignore daylight saving, and POSIX rules, in which UTC+3 is west.
CREATE OR REPLACE FUNCTION holdkeeper.timezone_problem(timezone text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF timezone ~* '^(UTC|GMT|Etc/GMT[+-]([0-9]|1[0-4])|[A-Za-z]+(/[A-Za-z_-]+)+)$' THEN
        PERFORM now() AT TIME ZONE timezone;
        RETURN NULL;
    ELSIF timezone IN (SELECT name FROM pg_timezone_names EXCEPT SELECT abbrev FROM pg_timezone_abbrevs) THEN
        RETURN NULL;  -- such as Japan; this list is slow to read
    END IF;
    RAISE invalid_parameter_value;
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN format('timezone must be UTC or a name such as Europe/Berlin, not %s.', to_json(left(timezone, 64)));
END $$;
