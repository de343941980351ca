-- Committed ahead of migration 002. A call that meets a migration must wait before it starts, or it would go on with
-- version 1's logic on version 2's tables. From version 2 on, holdkeeper.apply sees to that itself.

-- Each of version 1's writes begins with this function.
CREATE OR REPLACE FUNCTION holdkeeper.commit_durably() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE holdkeeper.installation IN ACCESS SHARE MODE;
    IF to_regclass('holdkeeper.hold') IS NOT NULL THEN
        RAISE serialization_failure USING MESSAGE = 'a newer release has migrated this database; upgrade holdkeeper';
    END IF;
    RETURN current_setting('synchronous_commit') IN ('on', 'remote_apply')
        OR set_config('synchronous_commit', 'on', true) = 'on';
END $$;

-- Version 1's `apply` looks at the tables' row types before it gets that far. On a connection that does not have them
-- cached, it would wait there, and then fail with an internal error. So it becomes a copy, behind a wait.
DO $$
BEGIN
    IF to_regproc('holdkeeper.apply_after_wait') IS NULL AND to_regproc('holdkeeper.apply') IS NOT NULL THEN
        EXECUTE replace(
            pg_get_functiondef('holdkeeper.apply'::regproc), 'holdkeeper.apply(', 'holdkeeper.apply_after_wait(');
        ALTER FUNCTION holdkeeper.apply_after_wait SECURITY INVOKER;
        CREATE OR REPLACE FUNCTION holdkeeper.apply(batch json, patience_ms integer, stuck text DEFAULT NULL)
        RETURNS SETOF holdkeeper.result LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $f$
        BEGIN
            PERFORM holdkeeper.commit_durably();
            RETURN QUERY SELECT * FROM holdkeeper.apply_after_wait(batch, patience_ms, stuck);
        END $f$;
    END IF;
END $$;

-- A call of the SQL API waits one step earlier, and then goes on with the new logic.
CREATE OR REPLACE FUNCTION holdkeeper.apply_one(call json) RETURNS holdkeeper.result
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    result holdkeeper.result;
BEGIN
    LOCK TABLE holdkeeper.installation IN ACCESS SHARE MODE;
    IF to_regclass('holdkeeper.hold') IS NOT NULL THEN
        RETURN holdkeeper.result_of(call);
    END IF;
    LOOP
        SELECT * INTO STRICT result FROM holdkeeper.apply(json_build_array(call), NULL);
        EXIT WHEN result.status <> 'busy';
    END LOOP;
    RETURN result;
END $$;
