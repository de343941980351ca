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

CREATE OR REPLACE FUNCTION holdkeeper.is_plain(budget holdkeeper.budget) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT budget.defined AND budget.also = '{}' $$;

-- `names`, followed by those of `more` that it lacks.
CREATE OR REPLACE FUNCTION holdkeeper.merged(INOUT names text[], more text[])
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY coalesce(more, '{}') LOOP
        IF name <> ALL (names) THEN
            names := array_append(names, name);
        END IF;
    END LOOP;
END $$;

-- As reach(), but quicker when none of them has a link.
CREATE OR REPLACE FUNCTION holdkeeper.with_links(names text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    unlinked integer := 0;
BEGIN
    IF names <> '{}' THEN
        PERFORM FROM holdkeeper.budget
        WHERE tenant_id = ANY (names) AND holdkeeper.is_plain(budget) AND holdkeeper.has_current_settings(budget);
        GET DIAGNOSTICS unlinked = ROW_COUNT;
    END IF;
    RETURN CASE WHEN unlinked = cardinality(names) THEN names ELSE holdkeeper.reach(names) END;
END $$;

-- The budgets and defaults that have a link of their own to `parent`, or if that `is_prefix`, to a name that starts so.
-- A prefix reads every budget that has links of its own, and no other. Only a bitmap scan can use the index.
CREATE OR REPLACE FUNCTION holdkeeper.members_of(parent text, is_prefix boolean)
RETURNS TABLE (kind text, name text, links jsonb)
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on SET enable_indexscan = off AS $$
BEGIN
    RETURN QUERY
        SELECT 'budget', tenant_id COLLATE "default", own -> 'also' FROM holdkeeper.budget
        WHERE NOT is_prefix AND own ? 'also' AND own -> 'also' ? parent
        UNION ALL
        SELECT 'budget', tenant_id COLLATE "default", own -> 'also' FROM holdkeeper.budget
        WHERE is_prefix AND own ? 'also'
          AND EXISTS (SELECT FROM jsonb_array_elements_text(own -> 'also') link WHERE link ^@ parent)
        UNION ALL
        SELECT 'default', prefix COLLATE "default", settings -> 'also' FROM holdkeeper.budget_default
        WHERE EXISTS (SELECT FROM jsonb_array_elements_text(settings -> 'also') link
                      WHERE link = parent OR (is_prefix AND link ^@ parent));
END $$;

-- False for a member that is about to lose the link, or that is unknown since its default was deleted.
CREATE OR REPLACE FUNCTION holdkeeper.keeps_link(kind text, name text, link text, planned jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT kind = 'default' OR link = ANY (holdkeeper.links_of(name, planned)) IS TRUE $$;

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

-- What counts against these budgets, or against followers of these defaults, gains links when they do. This is the
-- refusal if a hold on any of that would be over the limit, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.members_refusal(names text[], prefixes text[], planned jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE beneath(kind, name, links) AS (
            SELECT 'budget', unnest(names), NULL::jsonb
            UNION SELECT 'default', unnest(prefixes), NULL
            UNION SELECT member.* FROM beneath, holdkeeper.members_of(beneath.name, beneath.kind = 'default') member
        ), lists AS (
            SELECT min(initcap(kind) || ' ' || to_json(name)) AS subject,
                   coalesce(CASE WHEN kind = 'budget' THEN planned -> name END, links) AS links
            FROM beneath WHERE links IS NOT NULL GROUP BY 2)
        SELECT holdkeeper.invalid(subject, holdkeeper.count_problem(1 + cardinality(reached)))
        FROM lists, holdkeeper.reach(
            ARRAY(SELECT jsonb_array_elements_text(nullif(links, 'null'))), nullif(planned, '{}')) reached
        ORDER BY cardinality(reached) DESC LIMIT 1);
END $$;

-- One budget or default that counts against `parent`, as a message names it, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.some_member(parent text, planned jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT kind || ' ' || to_json(name) FROM holdkeeper.members_of(parent, false)
            WHERE holdkeeper.keeps_link(kind, name, parent, planned) LIMIT 1);
END $$;

-- The refusal of a deleted default if a link to one of its followers leads nowhere without it, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.needed_default_refusal(prefix text, planned jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT holdkeeper.refusal('conflict', format(
            'Default %s cannot be deleted while %s %s counts against budget %s, which needs it.',
            to_json(prefix), kind, to_json(name), to_json(link)))
        FROM holdkeeper.members_of(prefix, true), jsonb_array_elements_text(links) link
        WHERE CASE WHEN link ^@ prefix AND holdkeeper.links_of(link, planned) IS NULL
                   THEN holdkeeper.keeps_link(kind, name, link, planned) END
        LIMIT 1);
END $$;
