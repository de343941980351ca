-- The SQL API for budgets, credit and corrections. Each function only turns its arguments into a call.
--
-- An argument that is NULL counts as left out, except where that would remove a cap, refund everything or stop an
-- allowance. Those are asked for in words.
--
-- An `anycompatible` argument takes a value of any type, and an untyped one as text. Converting it can run a cast that
-- the caller wrote, so none of these functions may have the owner's rights.

-- Makes the call, unless there is a `problem` with its arguments. A call that has no reference gets a new one.
CREATE OR REPLACE FUNCTION holdkeeper.answer_to(call jsonb, problem text DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    IF problem IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', problem);
    END IF;
    RETURN holdkeeper.apply_one((jsonb_build_object('reference', gen_random_uuid()) || call)::json, NULL);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.as_balance_result(answer jsonb) RETURNS holdkeeper.balance_result
LANGUAGE sql STABLE AS $$
    SELECT jsonb_populate_record(
        NULL::holdkeeper.balance_result, answer || coalesce(nullif(answer -> 'balance', 'null'), '{}'))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.as_change_result(answer jsonb) RETURNS holdkeeper.change_result
LANGUAGE sql STABLE AS $$ SELECT answer ->> 'status', answer ->> 'message', answer -> 'changes' -> 0 IS NOT NULL $$;

-- A duration as its `seconds`. With any other value, both results are NULL.
CREATE OR REPLACE FUNCTION holdkeeper.read_duration(name text, value jsonb, OUT seconds jsonb, OUT problem text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    duration interval;
BEGIN
    duration := value #>> '{}';
    seconds := to_jsonb(extract(epoch FROM duration));
    IF date_trunc('month', duration) <> '0' THEN
        problem := name || ' must not be given in months or years, whose length varies; give it in days.';
    END IF;
EXCEPTION WHEN data_exception THEN
    NULL;
END $$;

-- `call` is a set_budget or a set_default, and `arguments` are its settings as they were passed.
CREATE OR REPLACE FUNCTION holdkeeper.answer_to_settings(call jsonb, arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    idle CONSTANT record := holdkeeper.read_duration('delete_after', arguments -> 'delete_after');
    settings CONSTANT jsonb := (
        SELECT jsonb_object_agg(key, CASE
            WHEN key = 'cap' THEN nullif(value, '"unlimited"')
            WHEN key = 'caps' AND jsonb_typeof(value) = 'object' THEN (
                SELECT coalesce(jsonb_object_agg(period, nullif(cap, '"unlimited"')), '{}')
                FROM jsonb_each(value) caps(period, cap))
            WHEN key = 'delete_after' THEN coalesce(idle.seconds, value)
            ELSE value END)
        FROM jsonb_each(arguments) WHERE value <> 'null' AND (key, value) <> ('cap', '"unchanged"'));
BEGIN
    RETURN holdkeeper.answer_to(call || jsonb_build_object('settings', settings), CASE
        WHEN arguments -> 'cap' = 'null' OR arguments @? '$.caps.* ? (@ == null)'
            THEN 'a cap must not be null; give an amount or ''unlimited'', or leave it out.'
        WHEN settings IS NULL THEN (call ->> 'op') || ' needs at least one setting that is not NULL.'
        ELSE idle.problem END);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.set_budget(
    tenant text, cap anycompatible DEFAULT 'unchanged'::text, period text DEFAULT NULL, timezone text DEFAULT NULL,
    mode text DEFAULT NULL, label text DEFAULT NULL, caps jsonb DEFAULT NULL, prepaid boolean DEFAULT NULL,
    also text[] DEFAULT NULL, warn_at numeric[] DEFAULT NULL, warn_below numeric DEFAULT NULL, unset text[] DEFAULT NULL
) RETURNS holdkeeper.balance_result LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to_settings(
        jsonb_build_object('op', 'set_budget', 'tenant', tenant),
        jsonb_build_object(
            'cap', cap, 'period', period, 'timezone', timezone, 'mode', mode, 'label', label, 'caps', caps,
            'prepaid', prepaid, 'also', also, 'warn_at', warn_at, 'warn_below', warn_below, 'unset', unset)))
$$;

-- What a client of version 1 calls. With these types, PostgreSQL gives untyped arguments to the function above.
CREATE OR REPLACE FUNCTION holdkeeper.set_budget(text, anycompatible, text, text, integer, double precision)
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a newer release has migrated this database; upgrade holdkeeper';
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.set_default(
    prefix text, cap anycompatible DEFAULT 'unchanged'::text, period text DEFAULT NULL, timezone text DEFAULT NULL,
    mode text DEFAULT NULL, label text DEFAULT NULL, caps jsonb DEFAULT NULL, prepaid boolean DEFAULT NULL,
    also text[] DEFAULT NULL, warn_at numeric[] DEFAULT NULL, warn_below numeric DEFAULT NULL,
    unset text[] DEFAULT NULL, delete_after interval DEFAULT NULL
) RETURNS holdkeeper.change_result LANGUAGE sql AS $$
    SELECT holdkeeper.as_change_result(holdkeeper.answer_to_settings(
        jsonb_build_object('op', 'set_default', 'prefix', prefix),
        jsonb_build_object(
            'cap', cap, 'period', period, 'timezone', timezone, 'mode', mode, 'label', label, 'caps', caps,
            'prepaid', prepaid, 'also', also, 'warn_at', warn_at, 'warn_below', warn_below, 'unset', unset,
            'delete_after', delete_after)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.delete_budget(tenant text) RETURNS holdkeeper.change_result
LANGUAGE sql AS $$
    SELECT holdkeeper.as_change_result(holdkeeper.answer_to(
        jsonb_build_object('op', 'delete_budget', 'tenant', tenant)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.delete_default(prefix text) RETURNS holdkeeper.change_result
LANGUAGE sql AS $$
    SELECT holdkeeper.as_change_result(holdkeeper.answer_to(
        jsonb_build_object('op', 'delete_default', 'prefix', prefix)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.grant(
    tenant text, amount numeric, reference text, expires anycompatible DEFAULT NULL::text,
    priority numeric DEFAULT NULL, category text DEFAULT NULL
) RETURNS holdkeeper.balance_result LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to(jsonb_build_object(
        'op', 'grant', 'tenant', tenant, 'amount', amount, 'reference', reference, 'terms', jsonb_build_object(
            'expires', coalesce(seconds, to_jsonb(expires)), 'priority', priority, 'category', category)), problem))
    FROM holdkeeper.read_duration('expires', to_jsonb(expires))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.end_grant(tenant text, reference text) RETURNS holdkeeper.balance_result
LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to(
        jsonb_build_object('op', 'end_grant', 'tenant', tenant, 'reference', reference)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.set_allowance(
    tenant text, amount numeric, every text DEFAULT NULL, rollover numeric DEFAULT NULL,
    start anycompatible DEFAULT NULL::text, category text DEFAULT NULL, priority numeric DEFAULT NULL
) RETURNS holdkeeper.balance_result LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to(
        jsonb_build_object('op', 'set_allowance', 'tenant', tenant, 'terms', jsonb_build_object(
            'amount', amount, 'every', every, 'rollover', rollover, 'start', start, 'category', category,
            'priority', priority)),
        CASE WHEN amount IS NULL THEN 'amount is required; to stop an allowance, call stop_allowance.' END))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.stop_allowance(tenant text) RETURNS holdkeeper.balance_result
LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to(
        jsonb_build_object('op', 'set_allowance', 'tenant', tenant, 'terms', '{}'::jsonb)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.adjust(
    tenant text, amount numeric, reference text, note text DEFAULT NULL, also text[] DEFAULT '{}',
    metadata jsonb DEFAULT NULL
) RETURNS holdkeeper.balance_result LANGUAGE sql AS $$
    SELECT holdkeeper.as_balance_result(holdkeeper.answer_to(jsonb_build_object(
        'op', 'adjust', 'tenant', tenant, 'amount', amount, 'reference', reference, 'note', note, 'also', also,
        'metadata', metadata)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.refund(
    id uuid, amount anycompatible DEFAULT 'all'::text, reference text DEFAULT NULL, note text DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE sql AS $$
    SELECT jsonb_populate_record(NULL::holdkeeper.result, holdkeeper.answer_to(
        jsonb_build_object('op', 'refund', 'hold_id', id, 'reference', reference, 'note', note,
                           'amount', holdkeeper.to_number(nullif(to_jsonb(amount), '"all"'))),
        CASE WHEN coalesce(to_jsonb(amount), 'null') = 'null'
             THEN 'amount must not be NULL; to refund everything, leave it out or give ''all''.' END))
$$;
