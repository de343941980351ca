-- The terms of a grant or an allowance, which a call gives as a JSON object: their limits, and their stored form.

-- A JSON string as a time, or NULL unless it is an ISO 8601 time with a zone.
CREATE OR REPLACE FUNCTION holdkeeper.to_time(value jsonb) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN value #>> '{}' ~ '^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d){0,2})$'
                THEN (value #>> '{}')::timestamptz END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.term_problem(term text, value jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    number CONSTANT numeric := holdkeeper.to_number(value);
BEGIN
    RETURN CASE
        WHEN term IN ('amount', 'rollover') THEN holdkeeper.amount_problem(term, number)
        WHEN term = 'every' THEN CASE WHEN value NOT IN ('"day"', '"week"', '"month"', '"year"')
                                      THEN 'every must be day, week, month or year.' END
        WHEN term = 'category' THEN holdkeeper.name_problem(
            term, CASE WHEN jsonb_typeof(value) = 'string' THEN value #>> '{}' END)
        WHEN term = 'priority' THEN CASE WHEN abs(number) > 1000000 OR number <> trunc(number)
                                         THEN 'priority must be a whole number from -1,000,000 to 1,000,000.' END
        WHEN term = 'expires' AND jsonb_typeof(value) = 'number' THEN CASE
            WHEN number NOT BETWEEN 0.000001 AND 10958 * 86400 THEN  -- which no Unix timestamp of today is
                'expires must be more than 0 seconds and at most 30 years, or a time with a zone; not a Unix timestamp.'
            END
        WHEN holdkeeper.to_time(value) IS NULL THEN format(
            '%s must be %sa time with a time zone.', term, CASE WHEN term = 'expires' THEN 'a duration, or ' END)
        WHEN holdkeeper.to_time(value) NOT BETWEEN '1970-01-01Z' AND '9000-01-01Z'
            THEN term || ' must be between the years 1970 and 9000.'
    END;
END $$;

-- `known` are the terms that this kind of call can have. One that is null counts as left out.
CREATE OR REPLACE FUNCTION holdkeeper.terms_problem(terms jsonb, known text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF jsonb_typeof(terms) <> 'object' THEN
        RETURN 'terms must be fields with values.';
    END IF;
    RETURN (SELECT min(CASE WHEN key = ANY (known) THEN holdkeeper.term_problem(key, value)
                            ELSE format('%s is no term of this call.', to_json(left(key, 64))) END)
            FROM jsonb_each(jsonb_strip_nulls(terms)));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.priority_in(terms jsonb) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce(trim_scale(holdkeeper.to_number(terms -> 'priority')), 50) $$;

-- These two give each term in one spelling, so that the same terms compare equal.
CREATE OR REPLACE FUNCTION holdkeeper.grant_terms(terms jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_strip_nulls(jsonb_build_object(
        'category', terms -> 'category',
        'expires', coalesce(to_jsonb(holdkeeper.time_text(holdkeeper.to_time(terms -> 'expires'))), terms -> 'expires'),
        'priority', nullif(holdkeeper.priority_in(terms), 50)))
$$;

-- NULL with no amount, which stops an allowance.
CREATE OR REPLACE FUNCTION holdkeeper.allowance_terms(terms jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN terms ->> 'amount' IS NOT NULL THEN jsonb_strip_nulls(jsonb_build_object(
        'amount', holdkeeper.amount_json(terms -> 'amount'),
        'category', terms -> 'category',
        'every', coalesce(terms ->> 'every', 'month'),
        'priority', holdkeeper.priority_in(terms),
        'rollover', holdkeeper.amount_json(coalesce(nullif(terms -> 'rollover', 'null'), '0')))) END
$$;

-- One of a grant's terms, for a message.
CREATE OR REPLACE FUNCTION holdkeeper.term_text(terms jsonb, term text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(CASE
        WHEN term = 'priority' THEN holdkeeper.priority_in(terms)::text
        WHEN term = 'category' THEN (terms -> term)::text
        WHEN jsonb_typeof(terms -> term) = 'number' THEN trim_scale((terms -> term)::numeric) || ' seconds'
        ELSE terms ->> term END, 'none')
$$;

-- When a grant with these terms expires, if it is made at `at`. NULL is never.
CREATE OR REPLACE FUNCTION holdkeeper.expiry_in(terms jsonb, at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN jsonb_typeof(terms -> 'expires') = 'number'
                THEN at + make_interval(secs => (terms -> 'expires')::double precision)
                ELSE holdkeeper.to_time(terms -> 'expires') END
$$;

-- An allowance's grants have references that begin so, and no other grant can.
CREATE OR REPLACE FUNCTION holdkeeper.allowance_prefix() RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT 'holdkeeper:allowance:' $$;
