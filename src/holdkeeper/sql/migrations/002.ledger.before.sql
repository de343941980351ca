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
