-- Who may call what. Every migration ends with this file, so that roles keep up with new functions.
-- The setting holdkeeper.new_roles has the roles to add, as JSON lists by kind. holdkeeper.revoked_roles lists those
-- whose earlier grants end.

DO $$
DECLARE
    owner CONSTANT oid := (SELECT relowner FROM pg_class WHERE oid = 'holdkeeper.installation'::regclass);
    has_ledger CONSTANT boolean := (SELECT kind = 'ledger' FROM holdkeeper.installation);
    host_tables CONSTANT text := $name$@host@.cost_ledger, @host@.cost_ledger_hold$name$;
    new_roles CONSTANT jsonb := current_setting('holdkeeper.new_roles');
    revoked CONSTANT jsonb := current_setting('holdkeeper.revoked_roles');
    apps regrole[];
    daemons regrole[];
    spenders regrole[];  -- with the apps
    readers regrole[];   -- with the apps and the daemons
    marks text[];
    statement text;
    role_name text;
    routine record;
BEGIN
    -- A role's kind is marked by a grant on one column of holdkeeper.installation. That follows a rename and a restore,
    -- and unlike a grant on a table or a function, it never comes from default privileges.
    SELECT array_agg(role) FILTER (WHERE kind = 'app'),
           array_agg(role) FILTER (WHERE kind = 'daemon'),
           array_agg(role) FILTER (WHERE kind IN ('app', 'spender')),
           array_agg(role) FILTER (WHERE kind IN ('app', 'daemon', 'reader')),
           array_agg(format('GRANT SELECT (%I) ON holdkeeper.installation TO %s', mark, role))
    INTO apps, daemons, spenders, readers, marks
    FROM (VALUES ('app', 'kind'), ('daemon', 'version'), ('spender', 'oldest_client'), ('reader', 'host_schema'))
         kinds(kind, mark), pg_roles, LATERAL (SELECT pg_roles.oid::regrole) named(role)
    WHERE new_roles -> kind ? rolname OR NOT revoked ? rolname AND pg_roles.oid IN (
        SELECT grantee FROM pg_attribute, aclexplode(attacl)
        WHERE attrelid = 'holdkeeper.installation'::regclass AND attname = mark);

    -- Take back all that was given unasked, or by an earlier release. The owner's own grants to other roles stay.
    FOR role_name IN
        SELECT 'PUBLIC' UNION SELECT quote_ident(rolname) FROM pg_roles
        WHERE oid <> owner AND rolname <> current_user
          AND (oid = ANY (spenders || readers) OR revoked ? rolname
               OR oid IN (SELECT grantee FROM pg_default_acl, aclexplode(defaclacl)))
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

    FOR statement IN
        SELECT unnest(marks) UNION ALL
        SELECT format('GRANT %s TO %s', what, role) FROM (VALUES
            (spenders || readers, 'USAGE ON SCHEMA holdkeeper'),
            (spenders, 'SELECT ON holdkeeper.installation'),
            (readers, 'SELECT ON ALL TABLES IN SCHEMA holdkeeper'),
            (CASE WHEN has_ledger THEN readers END, $name$USAGE ON SCHEMA @host@$name$),
            (CASE WHEN has_ledger THEN readers END, 'SELECT ON ' || host_tables)
        ) grants(roles, what), unnest(roles) role
    LOOP
        EXECUTE statement;
    END LOOP;

    -- Each row says who may call some routines, and how they run:
    --   owner       with the owner's rights
    --   like_owner  with the caller's, and the same settings as their copies NAME_as_owner
    --   caller      with the caller's, as whatever commits must
    --   reading     with the caller's, changing nothing. The STABLE and IMMUTABLE functions that these or the views
    --               call need no listing: the query finds them by the `holdkeeper.NAME(` in their callers' source.
    --               A wrong match lends no right. Granting all such functions would be simpler, but each that is
    --               PL/pgSQL then needs a fixed search_path, which would slow every reserve.
    FOR routine IN
        WITH RECURSIVE listed(roles, runs_as, names) AS (VALUES
            -- The ledger's calls. 42_roles.sql refuses those that a spender may not make.
            (spenders, 'owner', '{apply, apply_one, configure}'::name[]),
            (spenders, 'owner', '{reserve, heartbeat, progress, resize, settle, release}'),
            (spenders, 'caller', '{commit_result, commit_reserve, commit_heartbeat, commit_progress, commit_resize,
                                   commit_settle, commit_release, commit_adjust}'),
            (spenders, 'caller', '{set_budget, set_default, delete_budget, delete_default, grant, end_grant,
                                   set_allowance, stop_allowance, adjust, refund}'),
            (spenders, 'caller', '{answer_to, answer_to_settings, as_balance_result, as_change_result, read_duration,
                                   refusal, to_number}'),
            (apps, 'caller', '{application_right}'),
            (spenders || readers, 'owner', '{balance, balance_of, get, find}'),
            (spenders || daemons, 'caller', '{submit, flush, commit_durably}'),
            (spenders || daemons, 'owner', '{write_to_log}'),
            (apps || daemons, 'owner', '{seal, apply_verdicts}'),
            (apps, 'owner', '{create_key, revoke_key}'),
            (NULL, 'owner', '{complete_inserted_hold, count_inserted_holds}'),  -- triggers

            -- A tick
            (daemons, 'caller', '{sweep, try_expiry, is_due, had_chance_to_renew, budgets_of}'),
            (daemons, 'like_owner', '{choose_lapsed, expire_hold, outdated_failures}'),
            (daemons, 'owner', '{choose_lapsed_as_owner, expire_hold_as_owner, outdated_failures_as_owner,
                                 wait_for_budgets, note_expiry_failure, forget_failures, finish_tick,
                                 record_callers_expiry}'),
            (CASE WHEN NOT has_ledger THEN daemons END, 'caller', '{post_expiry}'),

            -- The daemon's other work
            (daemons, 'owner', '{touch_daemon, forget_daemon, lease_relay, retire_relay}'),
            (daemons, 'owner', '{cover_prefix, drop_prefix, note_policy_run}'),
            (daemons, 'owner', '{delete_idle_budgets, catch_up_credit}'),
            (daemons, 'owner', '{claim_events, finish_attempts, retry_events}'),

            -- Status, dry runs, reports and `check`
            (readers, 'owner', '{needs_callers_rights, has_lapsed_leases, count_lapsed_as_owner, try_verdicts}'),
            (readers, 'owner', '{try_sync, claims_on}'),
            (readers, 'like_owner', '{count_lapsed}'),
            (readers, 'reading', '{clock, backlog, reserved, is_covered, links_of, is_refused_by, due_moves}'),
            (readers, 'reading', '{spend_report, statement_report, credits_report, daily_spend_report, report_refusal,
                                   count_charges}'),
            (readers, 'reading', '{settings_record, default_record, allowance_record, key_record}'),
            (readers, 'reading', '{checkpoint_problem, spend_refusal, statement_refusal}'),
            (readers, 'reading', '{choose_cut, foreign_keys, holds_refunded_nothing, other_steps, deleted_budgets,
                                   read_step, narrowed, count_step}')
        ), ours AS MATERIALIZED (
            SELECT pg_proc.oid::regprocedure AS signature, proname AS name, prosecdef, provolatile, prosrc, lanname
            FROM pg_proc JOIN pg_language ON pg_language.oid = prolang WHERE pronamespace = 'holdkeeper'::regnamespace
        ), reading(name, source) AS (
            SELECT NULL::name, pg_get_viewdef(oid) COLLATE "C" FROM pg_class
            WHERE relnamespace = 'holdkeeper'::regnamespace AND relkind = 'v'
            UNION SELECT name, prosrc FROM listed JOIN ours ON name = ANY (names) WHERE runs_as = 'reading'
            UNION SELECT ours.name, prosrc FROM reading, regexp_matches(source, 'holdkeeper\.(\w+)\(', 'g') called, ours
            WHERE ours.name = called[1] AND provolatile <> 'v'
              AND NOT EXISTS (SELECT FROM listed WHERE ours.name = ANY (names) AND runs_as = 'owner')
        )
        SELECT signature, prosecdef, lanname, runs_as, roles
        FROM (TABLE listed UNION ALL SELECT readers, 'reading', array_agg(name) FROM reading) every
             JOIN ours ON name = ANY (names)
    LOOP
        IF routine.runs_as IN ('owner', 'like_owner') AND NOT routine.prosecdef THEN
            -- A connection keeps its plans, so one made while a table was small must suit it when it is large.
            EXECUTE format(
                'ALTER FUNCTION %s SECURITY %s SET search_path = pg_catalog, pg_temp'
                ' SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off'
                ' SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off',
                routine.signature, CASE routine.runs_as WHEN 'owner' THEN 'DEFINER' ELSE 'INVOKER' END);
        ELSIF routine.runs_as = 'reading' AND routine.lanname = 'plpgsql' THEN
            -- PL/pgSQL keeps the types that it found on a connection's first call, also for calls by the owner.
            EXECUTE format('ALTER FUNCTION %s SET search_path = pg_catalog, pg_temp', routine.signature);
        END IF;
        IF routine.roles IS NOT NULL THEN
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO %s', routine.signature, array_to_string(routine.roles, ','));
        END IF;
    END LOOP;
END $$;
