-- Host policies: their cover, and their verdicts.

-- Rebuilt field by field, since a daemon's role may give verdicts but make no other ledger call.
CREATE OR REPLACE FUNCTION holdkeeper.as_verdicts(calls json) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'op', CASE WHEN op IN ('settle', 'release') THEN op END, 'hold_id', hold_id, 'amount', amount,
        'seen_version', coalesce(seen_version, -1), 'actor', 'policy', 'policy', policy)), '[]')
    FROM json_populate_recordset(NULL::holdkeeper.call, calls)
$$;

-- As holdkeeper.apply, for calls that have `op` (settle or release), `hold_id`, `amount`, `seen_version` and `policy`.
CREATE OR REPLACE FUNCTION holdkeeper.apply_verdicts(
    verdicts json, lock_wait_ms integer, wait_for text, client_version integer, takes_turn boolean
) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM holdkeeper.admit(client_version);
    RETURN holdkeeper.apply_calls(holdkeeper.as_verdicts(verdicts), lock_wait_ms, wait_for, takes_turn);
END $$;

-- What each would be answered. It takes no lock and writes nothing.
CREATE OR REPLACE FUNCTION holdkeeper.try_verdicts(verdicts json) RETURNS TABLE (status text, message text)
LANGUAGE sql AS $$
    SELECT coalesce((SELECT (holdkeeper.step(call, hold, NULL, holdkeeper.clock())).status
                     FROM holdkeeper.hold WHERE hold.id = call.hold_id), 'unknown_hold'), NULL
    FROM json_populate_recordset(NULL::holdkeeper.call, holdkeeper.as_verdicts(verdicts)) call
$$;

CREATE OR REPLACE FUNCTION holdkeeper.cover_prefix(covered text, reconciler_name text) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$  -- its client may have gone
BEGIN
    PERFORM holdkeeper.commit_durably();
    INSERT INTO holdkeeper.policy (prefix, reconciler, covered_at) VALUES (covered, reconciler_name, holdkeeper.clock())
    ON CONFLICT (prefix) DO UPDATE SET reconciler = excluded.reconciler, failures = 0, last_error = NULL
    WHERE policy.reconciler <> excluded.reconciler;
    IF FOUND THEN
        INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, policy, prefix)
        VALUES (holdkeeper.clock(), 'policy_covered', 'daemon', session_user, reconciler_name, covered);
    END IF;
END $$;

-- `status` is ok, unknown, or lapsed when, without `force`, `lapsed` of its holds are past their lease.
CREATE OR REPLACE FUNCTION holdkeeper.drop_prefix(dropped text, force boolean, OUT status text, OUT lapsed bigint)
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    reconciler_name text;
BEGIN
    PERFORM holdkeeper.commit_durably();
    SELECT reconciler INTO reconciler_name FROM holdkeeper.policy WHERE prefix = dropped FOR UPDATE;
    lapsed := (SELECT count(*) FROM holdkeeper.holds WHERE state = 'held' AND expires_at < at AND covered_by = dropped);
    status := CASE WHEN reconciler_name IS NULL THEN 'unknown'
                   WHEN lapsed > 0 AND NOT force THEN 'lapsed' ELSE 'ok' END;
    IF status = 'ok' THEN
        DELETE FROM holdkeeper.policy WHERE prefix = dropped;
        INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, policy, prefix)
        VALUES (holdkeeper.clock(), 'policy_dropped', 'operator', session_user, reconciler_name, dropped);
    END IF;
END $$;

-- Records that the policy is running, and how that goes. False if the prefix is no longer covered.
CREATE OR REPLACE FUNCTION holdkeeper.note_policy_run(
    covered text, new_failures integer, error text, ends_clean_pass boolean
) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE holdkeeper.policy SET
        last_run_at = holdkeeper.clock(),
        failures = CASE WHEN ends_clean_pass THEN 0 ELSE failures + new_failures END,
        last_error = CASE WHEN NOT ends_clean_pass THEN coalesce(error, last_error) END
    WHERE prefix = covered;
    RETURN FOUND;
END $$;
