-- Who may call what. Every migration ends with this file, so that roles keep up with new functions.
-- The settings holdkeeper.new_app_roles and holdkeeper.new_daemon_roles name roles to add.

DO $$
DECLARE
    -- These run with the owner's rights.
    for_both CONSTANT text[] := '{seal, backlog, balance, apply_verdicts}';
    for_apps CONSTANT text[] :=
        '{apply, apply_one, set_budget, reserve, heartbeat, progress, resize, settle, release}';
    for_daemons CONSTANT text[] := '{choose_lapsed, expire_hold, wait_for_budgets, note_expiry_failure, finish_tick,
        touch_daemon, forget_daemon, lease_relay, retire_relay, cover_prefix, drop_prefix, note_policy_run}';
    triggers CONSTANT text[] := '{complete_inserted_hold, count_inserted_holds}';
    -- These run with the caller's, and change nothing. The views call them.
    for_reading CONSTANT text[] :=
        '{clock, reserved, net_cost, is_covered, local_day, available, in_period, day_start, reach}';
    routine record;
    grantee record;
BEGIN
    FOR routine IN
        SELECT oid::regprocedure AS signature FROM pg_proc
        WHERE pronamespace = 'holdkeeper'::regnamespace AND NOT prosecdef
          AND proname = ANY (for_both || for_apps || for_daemons || triggers)
    LOOP
        -- Plans are cached for a connection's life, so one made while a table was small must suit it when it is large.
        EXECUTE format(
            'ALTER FUNCTION %s SECURITY DEFINER SET search_path = pg_catalog, pg_temp'
            ' SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off'
            ' SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off', routine.signature);
    END LOOP;
    REVOKE ALL ON ALL ROUTINES IN SCHEMA holdkeeper FROM PUBLIC;

    -- A role is known by a function that only its kind may call.
    FOR grantee IN
        SELECT acl.grantee::regrole::text AS name, proname = 'apply' AS is_app
        FROM pg_proc, aclexplode(proacl) acl
        WHERE pronamespace = 'holdkeeper'::regnamespace AND proname IN ('apply', 'expire_hold') AND acl.grantee <> proowner
        UNION SELECT quote_ident(unnest(current_setting('holdkeeper.new_app_roles')::text[])), true
        UNION SELECT quote_ident(unnest(current_setting('holdkeeper.new_daemon_roles')::text[])), false
    LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA holdkeeper TO %s', grantee.name);
        EXECUTE format('GRANT SELECT ON ALL TABLES IN SCHEMA holdkeeper TO %s', grantee.name);
        IF (SELECT kind = 'ledger' FROM holdkeeper.installation) THEN
            EXECUTE format($grant$GRANT USAGE ON SCHEMA @host@ TO %s$grant$, grantee.name);
            EXECUTE format($grant$GRANT SELECT ON @host@.cost_ledger, @host@.cost_ledger_hold TO %s$grant$, grantee.name);
        END IF;
        FOR routine IN
            SELECT oid::regprocedure AS signature FROM pg_proc
            WHERE pronamespace = 'holdkeeper'::regnamespace AND proname = ANY (
                for_reading || for_both || CASE WHEN grantee.is_app THEN for_apps ELSE for_daemons || '{sweep}' END)
        LOOP
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO %s', routine.signature, grantee.name);
        END LOOP;
    END LOOP;
END $$;
