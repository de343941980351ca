-- Whose rights the sweeper reads holds with. They are the owner's, unless forced row-level security hides rows from the
-- owner. Then a gateway's holds can still be swept by a caller that bypasses it and may update them anyway.

-- Whether a policy's condition, or one of its alternatives, is true without a look at any row.
CREATE OR REPLACE FUNCTION holdkeeper.is_true_of_every_row(condition text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    piece text;
    alternative text;
    is_true boolean;
BEGIN
    FOREACH piece IN ARRAY string_to_array(condition, ' OR ') LOOP
        alternative := concat_ws(' OR ', alternative, piece);
        BEGIN
            EXECUTE 'SELECT ' || alternative INTO is_true;
        EXCEPTION
            WHEN syntax_error THEN CONTINUE;  -- that OR was inside parentheses or quotes
            WHEN OTHERS THEN is_true := false;  -- it names a column, or a setting that is not set
        END;
        EXIT WHEN is_true;
        alternative := NULL;
    END LOOP;
    RETURN is_true IS TRUE;
END $$;

-- Hidden rows cannot be counted, so this goes by the policies. For SELECT and for UPDATE, one permissive policy and
-- all restrictive ones must let every row through.
CREATE OR REPLACE FUNCTION holdkeeper.sees_every_hold() RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
BEGIN
    IF NOT row_security_active($name$@holds@$name$) THEN
        RETURN true;
    END IF;
    EXECUTE $query$EXPLAIN SELECT FROM @holds@ FOR UPDATE$query$;  -- planning reads the settings in every policy
    RETURN (
        SELECT count(*) = 2 FROM (
            SELECT FROM unnest('{r,w}'::"char"[]) command
                JOIN pg_policy ON polcmd IN (command, '*'),
                holdkeeper.is_true_of_every_row(pg_get_expr(polqual, polrelid, true)) passes
            WHERE polrelid = $name$@holds@$name$::regclass AND polqual IS NOT NULL
              AND EXISTS (SELECT FROM unnest(polroles) role WHERE role = 0 OR pg_has_role(role, 'USAGE'))
            GROUP BY command
            HAVING bool_or(polpermissive AND passes) AND bool_and(polpermissive OR passes)) open_commands);
EXCEPTION WHEN undefined_object OR data_exception OR raise_exception THEN  -- a policy wants a setting that is not set
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.caller_can_change_every_hold() RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (rolbypassrls OR rolsuper) AND has_table_privilege(oid, $name$@holds@$name$, 'SELECT')
       AND has_table_privilege(oid, $name$@holds@$name$, 'UPDATE')
    FROM pg_roles WHERE rolname = holdkeeper.calling_role()
$$;

-- Raises HK002 if neither the owner's rights nor the caller's will do.
CREATE OR REPLACE FUNCTION holdkeeper.needs_callers_rights() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    is_gateway CONSTANT boolean := (SELECT kind = 'gateway' FROM holdkeeper.installation);
BEGIN
    IF holdkeeper.sees_every_hold() THEN
        RETURN false;
    ELSIF is_gateway AND holdkeeper.caller_can_change_every_hold() THEN
        RETURN true;
    END IF;
    RAISE USING ERRCODE = 'HK002', MESSAGE = format(
        'Row-level security hides holds from the owner, %1$I, so this role can neither count nor expire them; %3$s'
        'give the owner BYPASSRLS, or run `CREATE POLICY holdkeeper ON %2$s TO %1$I USING (true)` '
        'and exempt it from any restrictive policy.',
        current_user, $name$@holds@$name$::regclass,
        CASE WHEN is_gateway THEN 'connect as a BYPASSRLS role with SELECT and UPDATE on the table, or ' END);
END $$;

-- A function runs with either its caller's rights or its owner's, so each step that reads holds gets a copy,
-- NAME_as_owner, which privileges.sql makes SECURITY DEFINER. A wrapper would make a tick several per cent slower.
DO $$
DECLARE
    step regproc;
BEGIN
    FOREACH step IN ARRAY '{holdkeeper.choose_lapsed, holdkeeper.expire_hold, holdkeeper.outdated_failures,
                            holdkeeper.count_lapsed}'::regproc[] LOOP
        EXECUTE regexp_replace(pg_get_functiondef(step), '[(]', '_as_owner(');
    END LOOP;
END $$;
