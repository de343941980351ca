-- The fields that can be set on a budget or a default: their limits, their stored form, and their audit records.

-- A JSON number or string as a number, and anything else as NaN, which every limit refuses.
CREATE OR REPLACE FUNCTION holdkeeper.to_number(value jsonb) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN value #>> '{}' ~ '^[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?$'
                THEN (value #>> '{}')::numeric WHEN value <> 'null' THEN 'NaN' END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.period_problem(period text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN (period IN ('day', 'week', 'month', 'lifetime')) IS NOT TRUE
                THEN 'period must be day, week, month or lifetime.' END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.is_list_of_text(value jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_typeof(value) = 'array' AND NOT value @? 'strict $[*] ? (@.type() != "string")'
$$;

CREATE OR REPLACE FUNCTION holdkeeper.field_problem(field text, value jsonb, is_default boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kind CONSTANT text := jsonb_typeof(value);
BEGIN
    CASE field
    WHEN 'cap', 'warn_below' THEN RETURN holdkeeper.amount_problem(field, coalesce(holdkeeper.to_number(value), 0));
    WHEN 'period' THEN RETURN holdkeeper.period_problem(value #>> '{}');
    WHEN 'caps' THEN RETURN CASE
        WHEN kind <> 'object' OR value = '{}' THEN 'caps must give an amount for each period.' ELSE (
        SELECT min(coalesce('caps: ' || holdkeeper.period_problem(key), holdkeeper.field_problem('cap', amount, false)))
        FROM jsonb_each(value) caps(key, amount)) END;
    WHEN 'timezone' THEN RETURN holdkeeper.timezone_problem(coalesce(value #>> '{}', ''));
    WHEN 'prepaid' THEN RETURN CASE WHEN kind <> 'boolean' THEN 'prepaid must be true or false.' END;
    WHEN 'also' THEN RETURN CASE WHEN NOT holdkeeper.is_list_of_text(value) THEN 'also must be a list of tenants.'
                                 ELSE holdkeeper.also_problem(ARRAY(SELECT jsonb_array_elements_text(value))) END;
    WHEN 'mode' THEN RETURN CASE WHEN value NOT IN ('"enforce"', '"observe"', '"blocked"')
                                 THEN 'mode must be enforce, observe or blocked.' END;
    WHEN 'label' THEN RETURN CASE WHEN kind NOT IN ('string', 'null') OR length(value #>> '{}') > 255
                                  THEN 'label must be text of at most 255 characters.' END;
    WHEN 'warn_at' THEN RETURN CASE WHEN (CASE WHEN kind = 'array' THEN (
        SELECT count(*) <= 10 AND bool_and(holdkeeper.to_number(percent) BETWEEN 0.01 AND 1000 IS TRUE) IS NOT FALSE
        FROM jsonb_array_elements(value) percent) END) IS NOT TRUE
        THEN 'warn_at must be a list of at most 10 percentages, each from 0.01 to 1000.' END;
    WHEN 'delete_after' THEN RETURN CASE
        WHEN NOT is_default THEN 'delete_after can be set only on a default.'
        WHEN holdkeeper.to_number(value) NOT BETWEEN 1 AND 3650 * 86400
            THEN 'delete_after must be from 1 second to 10 years.' END;
    WHEN 'unset' THEN RETURN CASE WHEN NOT holdkeeper.is_list_of_text(value) OR NOT value <@
        '["caps", "timezone", "also", "mode", "label", "warn_at", "warn_below", "delete_after"]'
        THEN 'unset can name caps, timezone, also, mode, label, warn_at, warn_below and delete_after.' END;
    ELSE RETURN format('%s is no setting.', to_json(left(field, 64)));
    END CASE;
END $$;

-- `given` are the fields of a call, and `current` those that are in force without it.
CREATE OR REPLACE FUNCTION holdkeeper.settings_problem(given jsonb, current jsonb, is_new boolean, is_default boolean)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    was_prepaid CONSTANT boolean := coalesce(current -> 'prepaid' = 'true', false);
    is_prepaid CONSTANT boolean := coalesce(
        given -> 'prepaid' = 'true', was_prepaid AND NOT (is_new AND given ?| '{cap, caps}'));
BEGIN
    IF jsonb_typeof(given) <> 'object' THEN
        RETURN 'its settings must be fields with values.';
    END IF;
    RETURN coalesce((SELECT min(holdkeeper.field_problem(key, value, is_default)) FROM jsonb_each(given)), CASE
        WHEN NOT is_new AND is_prepaid <> was_prepaid THEN 'prepaid cannot be changed once a budget exists.'
        WHEN is_prepaid AND given ?| '{cap, caps}'
            THEN 'cap cannot be set on a prepaid budget; grant it credit instead.'
        WHEN is_prepaid AND given ->> 'period' <> 'lifetime' THEN 'period must be lifetime for a prepaid budget.'
        WHEN NOT is_prepaid AND given -> 'warn_below' <> 'null'
            THEN 'only a prepaid budget can warn below an amount; this one can warn at percentages of its caps.'
        WHEN given ? 'caps' AND given ?| '{cap, period}' THEN 'give either caps, or cap and period.'
        WHEN (given ? 'cap') <> (given ? 'period') AND (SELECT count(*) > 1 FROM jsonb_object_keys(current -> 'caps'))
            THEN 'it has several caps, so give them all as caps, or give both cap and period to keep just one.'
        WHEN given -> 'unset' ?| ARRAY(
                SELECT regexp_replace(key, '^(cap|period)$', 'caps') FROM jsonb_object_keys(given) key)
            THEN 'a field cannot be both set and unset.'
    END);
END $$;

-- The stored form of the caps that a call gives. Of `cap` and `period`, one that it leaves out stays as it is.
CREATE OR REPLACE FUNCTION holdkeeper.given_caps(given jsonb, current jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    period text;
    cap jsonb;
BEGIN
    IF given ? 'caps' THEN
        -- Beside a real cap, an unlimited one says nothing.
        RETURN (SELECT coalesce(
                    jsonb_object_agg(key, holdkeeper.amount_json(value)) FILTER (WHERE value <> 'null'),
                    jsonb_build_object(coalesce(min(key), 'month'), NULL))
                FROM jsonb_each(given -> 'caps'));
    ELSIF current -> 'prepaid' IS DISTINCT FROM 'true' THEN
        SELECT key, value INTO period, cap FROM jsonb_each(current -> 'caps');
    END IF;
    cap := coalesce(given -> 'cap', cap);
    RETURN CASE WHEN cap IS NOT NULL AND given ?| '{cap, period}'
                THEN jsonb_build_object(coalesce(given ->> 'period', period, 'month'), holdkeeper.amount_json(cap)) END;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.amount_json(value jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT coalesce(to_jsonb(holdkeeper.rounded(holdkeeper.to_number(value))::text), 'null') $$;

-- `own` with the fields that a call gives, each in one spelling, so that the same settings compare equal.
CREATE OR REPLACE FUNCTION holdkeeper.with_fields(own jsonb, given jsonb, current jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    caps CONSTANT jsonb := holdkeeper.given_caps(given, current);
BEGIN
    own := own - ARRAY(SELECT jsonb_array_elements_text(given -> 'unset')) || (
        SELECT coalesce(jsonb_object_agg(key, CASE key
            WHEN 'also' THEN to_jsonb(ARRAY(SELECT DISTINCT jsonb_array_elements_text(value) COLLATE "C" ORDER BY 1))
            WHEN 'warn_at' THEN to_jsonb(ARRAY(
                SELECT DISTINCT holdkeeper.rounded(holdkeeper.to_number(percent))
                FROM jsonb_array_elements(value) percent ORDER BY 1)::text[])
            WHEN 'warn_below' THEN holdkeeper.amount_json(value)
            WHEN 'delete_after' THEN to_jsonb(round(holdkeeper.to_number(value)))
            ELSE value END), '{}')
        FROM jsonb_each(given - '{cap, period, caps, unset}'::text[]));
    IF caps IS NOT NULL THEN
        own := own || jsonb_build_object('caps', caps);
    END IF;
    RETURN own - CASE WHEN coalesce(own ->> 'label', '') = '' THEN 'label' ELSE '' END
               - CASE WHEN own ->> 'delete_after' IS NULL THEN 'delete_after' ELSE '' END
               - CASE WHEN own -> 'prepaid' = 'false' THEN 'prepaid' ELSE '' END;
END $$;

-- The field `budget` of an audit record, without the nulls. Its keys are sorted, for the hash.
CREATE OR REPLACE FUNCTION holdkeeper.settings_record(settings jsonb, follows text, own jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_strip_nulls(json_build_object(
            'also', settings -> 'also',
            'cap_usd', CASE WHEN count(*) = 1 AND settings -> 'prepaid' <> 'true' THEN min(value) END,
            'caps', CASE WHEN count(*) > 1 THEN json_object_agg(key, value ORDER BY key) END,
            'default', follows,
            'delete_after', settings -> 'delete_after',
            'mode', nullif(settings ->> 'mode', 'enforce'),
            'own', CASE WHEN follows IS NOT NULL
                        THEN ARRAY(SELECT jsonb_object_keys(own - 'label') COLLATE "C" ORDER BY 1) END,
            'period', CASE WHEN count(*) = 1 THEN min(key) END,
            'prepaid', settings -> 'prepaid',
            'timezone', settings -> 'timezone',
            'warn_at', settings -> 'warn_at',
            'warn_below', settings -> 'warn_below'))
        FROM jsonb_each_text(settings -> 'caps'));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.default_record(settings jsonb) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.settings_record(
        holdkeeper.in_force(settings, settings ? 'prepaid')
            || jsonb_build_object('delete_after', settings -> 'delete_after'),
        NULL, NULL)
$$;

CREATE OR REPLACE FUNCTION holdkeeper.record_settings(budgets holdkeeper.budget[], actor text, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, tenant_id, budget)
    SELECT at, CASE WHEN defined THEN 'budget_set' ELSE 'budget_deleted' END, coalesce(actor, 'application'),
           session_user, tenant_id, CASE WHEN defined THEN holdkeeper.settings_record(settings, follows, own) END
    FROM unnest(budgets);
END $$;
