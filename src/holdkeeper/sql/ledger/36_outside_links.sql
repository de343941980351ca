-- A key with prefixes can change only its own tenants' settings. Their links to budgets outside those prefixes are
-- someone else's limits on it, so it can neither see nor drop them, nor the inside links that lead to them. It cannot
-- add one, since the server lets it name no such budget. With no `prefixes`, nothing is outside.

CREATE OR REPLACE FUNCTION holdkeeper.outside(links jsonb, prefixes text[]) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(jsonb_agg(link), '[]') FROM jsonb_array_elements_text(links) link
    WHERE prefixes IS NOT NULL AND NOT link ^@ ANY (prefixes)
$$;

-- `fields`, with the outside links of `settings` added to its `also`.
CREATE OR REPLACE FUNCTION holdkeeper.with_outside_links(fields jsonb, settings jsonb, prefixes text[]) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN links = '[]' THEN fields
                ELSE fields || jsonb_build_object('also', coalesce(fields -> 'also', '[]') || links) END
    FROM holdkeeper.outside(settings -> 'also', prefixes) links
$$;

-- The outside budgets that these settings count against, however indirectly.
CREATE OR REPLACE FUNCTION holdkeeper.outside_reach(settings jsonb, prefixes text[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.outside(
        to_jsonb(holdkeeper.reach(ARRAY(SELECT jsonb_array_elements_text(settings -> 'also')))), prefixes)
$$;

-- The refusal of a change from one set of settings to another that reaches fewer outside budgets, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.outside_links_refusal(subject text, before jsonb, after jsonb, prefixes text[])
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN NOT holdkeeper.outside_reach(before, prefixes) <@ holdkeeper.outside_reach(after, prefixes)
                THEN holdkeeper.refusal('forbidden', subject
                    || ': this would drop a link that leads outside the key''s prefixes.') END;
END $$;

-- A refusal of links, in words that name no budget outside the prefixes.
CREATE OR REPLACE FUNCTION holdkeeper.without_outside_names(refusal json, prefixes text[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN prefixes IS NULL OR refusal IS NULL THEN refusal
        WHEN refusal ->> 'tenant' ^@ ANY (prefixes) THEN holdkeeper.unknown_tenant(refusal ->> 'tenant')
        WHEN refusal ->> 'status' = 'invalid_input' THEN holdkeeper.refusal(
            'invalid_input', 'The links would make a cycle, or make a hold count against too many budgets.')
        ELSE holdkeeper.refusal('conflict', 'Another budget or default has a link that needs this one.') END;
END $$;

-- The refusal of a negative adjustment on these budgets, or NULL. Unlike a refund, it has no upper limit, so through a
-- link it could make any amount of room in an outside budget.
CREATE OR REPLACE FUNCTION holdkeeper.outside_room_refusal(names text[], prefixes jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN holdkeeper.outside(to_jsonb(names), ARRAY(SELECT jsonb_array_elements_text(prefixes))) <> '[]'
                THEN holdkeeper.refusal('forbidden', 'This would make room in a budget outside the key''s prefixes; '
                                                     'refund a hold instead, or use a key that covers it.') END;
END $$;
