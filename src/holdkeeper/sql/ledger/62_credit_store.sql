-- Storing credit's moves, each with its audit record. The budget must be locked.

-- The field `credit` of a move's audit record. Its keys are sorted, for the hash.
CREATE OR REPLACE FUNCTION holdkeeper.move_record(made holdkeeper.credit_move) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'day', made.day, 'grant', made.grant_number, 'kept_for', made.hold_id,
        'priority', CASE WHEN made.kind IN ('granted', 'renewed') THEN (
            SELECT priority FROM holdkeeper.credit_grant
            WHERE (tenant_id, number) = (made.tenant_id, made.grant_number)) END)
$$;

-- `actor` made the call, and is named on the move that the call asked for.
CREATE OR REPLACE FUNCTION holdkeeper.save_moves(
    account holdkeeper.credit_account, moves holdkeeper.credit_move[], actor text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    more record;
BEGIN
    WITH saved AS (
        INSERT INTO holdkeeper.credit_move (
            tenant_id, at, day, kind, grant_number, amount, expires_at, hold_id, reference)
        SELECT account.tenant_id, at, at AT TIME ZONE account.timezone, kind, grant_number, amount, expires_at, hold_id,
               reference
        FROM unnest(moves)
        RETURNING *, holdkeeper.move_record(credit_move) AS credit,
                  kind IN ('granted', 'debited', 'ended') AS was_asked)
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, tenant_id, amount, expires_at, credit)
    SELECT at, 'credit_' || kind, CASE WHEN was_asked THEN coalesce(actor, 'application') END,
           CASE WHEN was_asked THEN session_user END, tenant_id, amount, expires_at, credit
    FROM saved ORDER BY id;

    FOR more IN SELECT * FROM holdkeeper.totals_by_grant(moves) LOOP
        IF more.number = 0 THEN  -- a surplus is the live credit of a grant of nothing, which is spent before any other
            INSERT INTO holdkeeper.credit_grant (tenant_id, number, reference, is_renewal, priority, granted_at, amount)
            VALUES (account.tenant_id, 0, '', false, -2147483648, (moves[1]).at, 0) ON CONFLICT DO NOTHING;
        END IF;
        UPDATE holdkeeper.credit_grant SET used = used + more.used, expired = expired + more.expired,
                                           taken_back = taken_back + more.taken_back, live = live + more.live
        WHERE (tenant_id, number) = (account.tenant_id, more.number);
    END LOOP;
END $$;

-- Keeps the stack of draws and the holds' kept credit in step with the moves. Returns the account with its new totals.
CREATE OR REPLACE FUNCTION holdkeeper.save_draws_and_kept(
    INOUT account holdkeeper.credit_account, moves holdkeeper.credit_move[]
) LANGUAGE plpgsql AS $$
DECLARE
    made holdkeeper.credit_move;
BEGIN
    FOREACH made IN ARRAY moves LOOP
        account.cap := account.cap + holdkeeper.cap_change_of(made.kind, made.amount);
        IF made.kind = 'debited' THEN
            account.to_take_back := account.to_take_back + made.amount;
        ELSIF made.kind = 'taken_back' THEN
            account.to_take_back := account.to_take_back - made.amount;
        ELSIF made.kind = 'used' AND made.amount > 0 THEN
            INSERT INTO holdkeeper.credit_draw (tenant_id, used_before, grant_number, expires_at)
            VALUES (account.tenant_id, account.used, made.grant_number, made.expires_at);
            account.used := account.used + made.amount;
        ELSIF made.kind = 'used' THEN
            account.used := account.used + made.amount;
            DELETE FROM holdkeeper.credit_draw WHERE tenant_id = account.tenant_id AND used_before >= account.used;
        END IF;

        IF made.hold_id IS NOT NULL THEN
            INSERT INTO holdkeeper.kept_credit AS kept (tenant_id, hold_id, grant_number, lapsed_at, amount)
            VALUES (account.tenant_id, made.hold_id, made.grant_number, made.expires_at,
                    CASE WHEN made.kind = 'kept' THEN made.amount ELSE -made.amount END)
            ON CONFLICT (tenant_id, hold_id, grant_number, lapsed_at)
            DO UPDATE SET amount = kept.amount + excluded.amount;
            DELETE FROM holdkeeper.kept_credit
            WHERE (tenant_id, hold_id, grant_number, amount) = (account.tenant_id, made.hold_id, made.grant_number, 0);
        END IF;
    END LOOP;
END $$;

-- Stores a change, and returns the budget with what calls need to know of its credit. They catch up again at its next
-- expiry or renewal, or else at midnight, so that the costs in between are all of one day.
CREATE OR REPLACE FUNCTION holdkeeper.save_credit(
    INOUT budget holdkeeper.budget, change holdkeeper.credit_change, at timestamptz, actor text DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    account holdkeeper.credit_account := change.account;
BEGIN
    -- The columns are named, so that one which a later release adds gets its default.
    INSERT INTO holdkeeper.credit_grant (
        tenant_id, number, reference, is_renewal, terms, category, priority, granted_at, expires_at, amount)
    SELECT tenant_id, number, reference, is_renewal, terms, category, priority, granted_at, expires_at, amount
    FROM unnest(change.grants)
    ON CONFLICT (tenant_id, number) DO UPDATE SET expires_at = excluded.expires_at;
    IF change.moves <> '{}' THEN
        PERFORM holdkeeper.save_moves(account, change.moves, actor);
        account := holdkeeper.save_draws_and_kept(account, change.moves);
    END IF;

    account.timezone := budget.timezone;
    account.due_at := least(account.renews_at, (SELECT min(expires_at) FROM unnest(holdkeeper.lots_of(account))));
    account.current_until := least(account.due_at, holdkeeper.day_start(budget, holdkeeper.local_day(budget, at) + 1));
    INSERT INTO holdkeeper.credit_account (
        tenant_id, cap, used, to_take_back, last_grant, timezone, due_at, current_until, allowance, starts_at, anchor,
        anchor_every, renewal, renews_at)
    SELECT tenant_id, cap, used, to_take_back, last_grant, timezone, due_at, current_until, allowance, starts_at,
           anchor, anchor_every, renewal, renews_at
    FROM unnest(ARRAY[account])
    ON CONFLICT (tenant_id) DO UPDATE SET
        cap = excluded.cap, used = excluded.used, to_take_back = excluded.to_take_back,
        last_grant = excluded.last_grant, timezone = excluded.timezone, due_at = excluded.due_at,
        current_until = excluded.current_until, allowance = excluded.allowance, starts_at = excluded.starts_at,
        anchor = excluded.anchor, anchor_every = excluded.anchor_every, renewal = excluded.renewal,
        renews_at = excluded.renews_at;

    budget.cap := account.cap;
    budget.renews_at := holdkeeper.next_renewal(account);
    budget.has_kept_credit := EXISTS (SELECT FROM holdkeeper.kept_credit WHERE tenant_id = budget.tenant_id);
    budget.current_until := account.current_until;
    budget.warn_from := holdkeeper.warn_at_once(budget);
    -- A row whose spend is still to be summed must go on saying so.
    UPDATE holdkeeper.budget stored SET
        cap = budget.cap, renews_at = budget.renews_at, has_kept_credit = budget.has_kept_credit,
        warn_from = budget.warn_from,
        current_until = CASE WHEN current_until = '-infinity' THEN current_until ELSE budget.current_until END
    WHERE tenant_id = budget.tenant_id;
END $$;

-- Stores all that is due for a prepaid budget, with the events, each dated when it was due.
CREATE OR REPLACE FUNCTION holdkeeper.caught_up(
    INOUT budget holdkeeper.budget, at timestamptz, uncounted uuid[] DEFAULT '{}'
) LANGUAGE plpgsql AS $$
DECLARE
    due holdkeeper.credit_change;
    earlier holdkeeper.budget;
    instant record;
BEGIN
    budget := holdkeeper.with_spend_summed(budget, at);
    IF NOT EXISTS (SELECT FROM holdkeeper.credit_account WHERE tenant_id = budget.tenant_id) THEN
        RETURN;
    END IF;
    due := holdkeeper.credit_due(budget, at, uncounted);
    budget := holdkeeper.save_credit(budget, due, at);

    -- Each instant at which the cap changed may have its own event.
    earlier := budget;
    earlier.cap := (due.account).cap;
    FOR instant IN
        SELECT made.at, sum(holdkeeper.cap_change_of(kind, amount)) AS cap_change
        FROM unnest(due.moves) made WHERE budget.warn_from IS NOT NULL AND kind IN ('renewed', 'expired')
        GROUP BY made.at ORDER BY made.at
    LOOP
        earlier.cap := earlier.cap + instant.cap_change;
        earlier := holdkeeper.warned(earlier, instant.at);
    END LOOP;
    PERFORM holdkeeper.forget_refusals(budget.tenant_id)
    WHERE EXISTS (SELECT FROM unnest(due.moves) WHERE kind = 'renewed' AND amount > 0);
END $$;

-- For the daemon, so that idle accounts get their events. It passes over budgets that are locked, and returns how many
-- it has caught up. It keeps those locked until its commit, so it stops after 50 ms.
CREATE OR REPLACE FUNCTION holdkeeper.catch_up_credit() RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    ignored boolean := holdkeeper.admit(NULL) AND holdkeeper.commit_durably();
    stop_at CONSTANT timestamptz := clock_timestamp() + interval '50 ms';
    due_by CONSTANT timestamptz := holdkeeper.clock();
    tenant text;
    budgets integer := 0;
BEGIN
    FOR tenant IN SELECT tenant_id FROM holdkeeper.credit_account WHERE due_at <= due_by ORDER BY due_at LOOP
        PERFORM holdkeeper.bring_up_to_date(budget, holdkeeper.clock(), false)
        FROM unnest(holdkeeper.lock_free_budgets(ARRAY[tenant])) budget;
        budgets := budgets + FOUND::integer;
        EXIT WHEN budgets > 0 AND clock_timestamp() > stop_at;
    END LOOP;
    RETURN budgets;
EXCEPTION WHEN lock_not_available THEN
    RETURN 0;
END $$;
