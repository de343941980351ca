-- Who may call what. Every migration ends with this file, so that roles keep up with new functions.
-- The settings holdkeeper.new_app_roles and holdkeeper.new_daemon_roles name roles to add.

DO $$
DECLARE
    -- These run with the owner's rights.
    for_both CONSTANT text[] := '{seal, needs_callers_rights, has_lapsed_leases, count_lapsed_as_owner, balance,
        balance_of, apply_verdicts, try_verdicts, write_to_log, claims_on}';
    for_apps CONSTANT text[] :=
        '{apply, apply_one, configure, set_budget, reserve, heartbeat, progress, resize, settle, release,
        create_key, revoke_key}';
    for_daemons CONSTANT text[] := '{choose_lapsed_as_owner, expire_hold_as_owner, outdated_failures_as_owner,
        wait_for_budgets, note_expiry_failure, forget_failures, finish_tick, record_callers_expiry,
        delete_idle_budgets, catch_up_credit, claim_events, finish_attempts, retry_events,
        touch_daemon, forget_daemon, lease_relay, retire_relay, cover_prefix, drop_prefix, note_policy_run}';
    triggers CONSTANT text[] := '{complete_inserted_hold, count_inserted_holds}';
    -- These run with the caller's rights, and with the same settings as their copies above.
    sweep_steps CONSTANT text[] := '{choose_lapsed, expire_hold, outdated_failures, count_lapsed}';
    -- These run with the caller's. A tick calls them.
    for_ticks CONSTANT text[] := '{sweep, try_expiry, is_due, had_chance_to_renew, budgets_of}';
    -- These commit, or prepare a commit, so they run with the caller's.
    procedures CONSTANT text[] := '{submit, flush, commit_durably, commit_result, commit_reserve, commit_heartbeat,
        commit_progress, commit_resize, commit_settle, commit_release}';
    -- These run with the caller's, and change nothing. The views call them.
    for_reading CONSTANT text[] :=
        '{clock, reserved, net_cost, is_covered, local_day, available, room, in_period, day_start, reach,
        links_of, stored_budget, as_of, resolved, in_force, with_settings, default_for, version_of_default,
        has_current_settings, summed_cap, with_caps, under_cap, caps_of, cap_json, balance_json, settings_record,
        default_record, allows_nothing, quarter_of, amount_text, time_text, nanoseconds, record_fields, backlog,
        count_lapsed, resets_at, warn_at_once, granted_cap, with_spend_summed, has_current_totals, needs_resolving,
        to_number, priority_in, allowance_prefix, new_move, new_grant, has_had_credit, account_of, lots_of, share_of,
        allot, pay, give_back_moves, cap_change_of, totals_by_grant, anniversary, renewals, with_lapse_times,
        kept_moves, lapse_moves, credit_due, with_rollovers, next_renewal, with_credit,
        unstored_credit, due_moves, lacks_room, is_refused_by, grants_of, allowance_record, key_record}';
    for_reports CONSTANT text[] := '{spend_report, statement_report, credits_report, report_refusal, charge_days,
        utc_day, has_prefix, grant_names, credit_entries, charge_entries, nearest_charge_times, balance_before,
        nearest_credit_times, page_span, daily_spend_report, count_charges}';
    owner CONSTANT oid := (SELECT relowner FROM pg_class WHERE oid = 'holdkeeper.installation'::regclass);
    has_ledger CONSTANT boolean := (SELECT kind = 'ledger' FROM holdkeeper.installation);
    host_tables CONSTANT text := $name$@host@.cost_ledger, @host@.cost_ledger_hold$name$;
    apps regrole[];
    daemons regrole[];
    routine record;
    role_name text;
    granted regrole;
BEGIN
    FOR routine IN
        SELECT oid::regprocedure AS signature,
               CASE WHEN proname = ANY (sweep_steps) THEN 'INVOKER' ELSE 'DEFINER' END AS security
        FROM pg_proc
        WHERE pronamespace = 'holdkeeper'::regnamespace AND NOT prosecdef
          AND proname = ANY (for_both || for_apps || for_daemons || triggers || sweep_steps)
    LOOP
        -- Plans are cached for a connection's life, so one made while a table was small must suit it when it is large.
        EXECUTE format(
            'ALTER FUNCTION %s SECURITY %s SET search_path = pg_catalog, pg_temp'
            ' SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off'
            ' SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off',
            routine.signature, routine.security);
    END LOOP;
    -- PL/pgSQL keeps the types that it found on a connection's first call, also for later ones with the owner's rights.
    FOR routine IN
        SELECT pg_proc.oid::regprocedure AS signature FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
        WHERE pronamespace = 'holdkeeper'::regnamespace AND proname = ANY (for_reading || for_reports)
          AND lanname = 'plpgsql'
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = pg_catalog, pg_temp', routine.signature);
    END LOOP;

    -- A role is known by a grant on one column: `kind` for an application, `version` for a daemon. That follows
    -- a rename and a restore, and unlike a grant on a table or a function, it never comes from default privileges.
    SELECT array_agg(grantee) FILTER (WHERE attname = 'kind'), array_agg(grantee) FILTER (WHERE attname = 'version')
    INTO apps, daemons
    FROM pg_attribute, aclexplode(attacl) WHERE attrelid = 'holdkeeper.installation'::regclass AND grantee <> 0;
    apps := apps || ARRAY(
        SELECT oid::regrole FROM pg_roles WHERE rolname = ANY (current_setting('holdkeeper.new_app_roles')::text[]));
    daemons := daemons || ARRAY(
        SELECT oid::regrole FROM pg_roles WHERE rolname = ANY (current_setting('holdkeeper.new_daemon_roles')::text[]));

    -- Take back all that was given unasked, or by an earlier release. The owner's own grants to other roles stay.
    FOR role_name IN
        SELECT 'PUBLIC' UNION SELECT quote_ident(rolname) FROM pg_roles
        WHERE oid <> owner AND rolname <> current_user
          AND (oid = ANY (apps || daemons) OR oid IN (SELECT grantee FROM pg_default_acl, aclexplode(defaclacl)))
    LOOP
        EXECUTE format(
            'REVOKE ALL ON SCHEMA holdkeeper FROM %1$s CASCADE;'
            'REVOKE ALL ON ALL TABLES IN SCHEMA holdkeeper FROM %1$s CASCADE;'
            'REVOKE ALL ON ALL SEQUENCES IN SCHEMA holdkeeper FROM %1$s CASCADE;'
            'REVOKE ALL ON ALL ROUTINES IN SCHEMA holdkeeper FROM %1$s CASCADE', role_name);
        IF has_ledger THEN
            EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', host_tables, role_name);
        END IF;
    END LOOP;

    FOREACH granted IN ARRAY apps || daemons LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA holdkeeper TO %s', granted);
        EXECUTE format('GRANT SELECT ON ALL TABLES IN SCHEMA holdkeeper TO %s', granted);
        EXECUTE format('GRANT SELECT (%s) ON holdkeeper.installation TO %s', concat_ws(
            ', ', CASE WHEN granted = ANY (apps) THEN 'kind' END, CASE WHEN granted = ANY (daemons) THEN 'version' END),
            granted);
        IF has_ledger THEN
            EXECUTE format($grant$GRANT USAGE ON SCHEMA @host@ TO %s$grant$, granted);
            EXECUTE format('GRANT SELECT ON %s TO %s', host_tables, granted);
        END IF;
        FOR routine IN
            SELECT oid::regprocedure AS signature FROM pg_proc
            WHERE pronamespace = 'holdkeeper'::regnamespace AND proname = ANY (
                for_reading || for_reports || for_both || procedures
                || CASE WHEN granted = ANY (apps) THEN for_apps END
                || CASE WHEN granted = ANY (daemons) THEN for_daemons || sweep_steps || for_ticks END
                || CASE WHEN granted = ANY (daemons) AND NOT has_ledger THEN '{post_expiry}'::text[] END)
        LOOP
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO %s', routine.signature, granted);
        END LOOP;
    END LOOP;
END $$;
