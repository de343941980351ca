-- Links: the budgets that a budget counts against too.
-- `planned` has the links that some budgets are about to get, by name, with null for one that will be unknown.

-- NULL if there is no such budget, and no default for it.
CREATE OR REPLACE FUNCTION holdkeeper.links_of(name text, planned jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    budget holdkeeper.budget;
BEGIN
    IF planned ? name THEN
        RETURN CASE WHEN planned -> name <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text(planned -> name)) END;
    END IF;
    budget := holdkeeper.stored_budget(name);
    IF NOT (budget.defined AND holdkeeper.has_current_settings(budget)) THEN
        budget := holdkeeper.resolved(budget);
    END IF;
    RETURN CASE WHEN budget.defined THEN budget.also END;
END $$;

-- These budgets, and all that they count against, however indirectly.
CREATE OR REPLACE FUNCTION holdkeeper.reach(names text[], planned jsonb DEFAULT NULL) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    newest text[] := names;
BEGIN
    LOOP
        newest := ARRAY(
            SELECT DISTINCT link FROM unnest(newest) name, LATERAL (SELECT unnest(coalesce(
                (SELECT also FROM holdkeeper.budget  -- the usual case, which saves a call
                 WHERE tenant_id = name AND planned IS NULL AND defined AND holdkeeper.has_current_settings(budget)),
                holdkeeper.links_of(name, planned)))) links(link)
            WHERE link <> ALL (names));
        EXIT WHEN newest = '{}';
        names := names || newest;
    END LOOP;
    RETURN names;
END $$;

-- The budgets that have a link of their own to this one. Only a bitmap scan can use the index.
CREATE OR REPLACE FUNCTION holdkeeper.members_of(parent text) RETURNS TABLE (name text, links text[])
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on SET enable_indexscan = off AS $$
BEGIN
    RETURN QUERY SELECT tenant_id COLLATE "default", also FROM holdkeeper.budget
                 WHERE also @> ARRAY[parent] AND also <> '{}' AND own ? 'also';
END $$;

-- Links change one transaction at a time, or two could each add half of a cycle. The write makes an old snapshot fail.
CREATE OR REPLACE FUNCTION holdkeeper.lock_links() RETURNS void
LANGUAGE sql AS $$
    INSERT INTO holdkeeper.budget_links (changes) VALUES (1)
    ON CONFLICT (only_row) DO UPDATE SET changes = budget_links.changes + 1
$$;

-- The refusal of these links, or NULL. `subject` is the budget or default that is to have them, as a message names it.
CREATE OR REPLACE FUNCTION holdkeeper.links_refusal(subject text, links text[], planned jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    reached CONSTANT text[] := holdkeeper.reach(links, planned);
    name text;
BEGIN
    FOREACH name IN ARRAY links LOOP
        IF holdkeeper.links_of(name, planned) IS NULL THEN
            RETURN holdkeeper.unknown_tenant(name, subject);
        END IF;
    END LOOP;
    FOREACH name IN ARRAY reached LOOP
        IF name = ANY (holdkeeper.reach(coalesce(holdkeeper.links_of(name, planned), '{}'), planned)) THEN
            RETURN holdkeeper.refusal('invalid_input', format(
                '%s: also would make a cycle: %s would count against itself.', subject, to_json(name)));
        END IF;
    END LOOP;
    RETURN holdkeeper.invalid(subject, holdkeeper.count_problem(1 + cardinality(reached)));
END $$;

-- The budgets beneath one that gains links gain them too, and must stay within the limit.
CREATE OR REPLACE FUNCTION holdkeeper.members_problem(parent text, planned jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE beneath(name, links) AS (
            SELECT parent, NULL::text[]
            UNION
            SELECT member.name, member.links FROM beneath, holdkeeper.members_of(beneath.name) member)
        SELECT holdkeeper.count_problem(1 + max(cardinality(holdkeeper.reach(links, planned))))
        FROM (SELECT DISTINCT links FROM beneath WHERE links IS NOT NULL AND NOT planned ? name) lists);
END $$;

-- One budget or default that counts against `parent`, as a message names it, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.some_member(parent text, planned jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT 'budget ' || to_json(name) FROM holdkeeper.members_of(parent)
         WHERE NOT planned ? name OR planned -> name ? parent LIMIT 1),
        (SELECT 'default ' || to_json(prefix) FROM holdkeeper.budget_default
         WHERE settings -> 'also' ? parent LIMIT 1));
END $$;

-- The refusal of a deleted default if a budget's own link now leads nowhere, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.needed_default_refusal(prefix text, planned jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT holdkeeper.refusal('conflict', format(
            'Default %s cannot be deleted while budget %s counts against budget %s, which needs it.',
            to_json(prefix), to_json(tenant_id), to_json(link)))
        FROM holdkeeper.budget, jsonb_array_elements_text(own -> 'also') link
        WHERE own ? 'also' AND CASE WHEN starts_with(link, prefix) AND holdkeeper.links_of(link, planned) IS NULL
                                    THEN link = ANY (holdkeeper.links_of(tenant_id, planned)) END
        LIMIT 1);
END $$;
