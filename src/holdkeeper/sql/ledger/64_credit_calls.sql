-- The calls on credit. A grant comes in a batch like any call on money. `end_grant` and `set_allowance` come alone,
-- like the calls on settings, so the table has every hold that is open.

-- NULL if the grant can be made.
CREATE OR REPLACE FUNCTION holdkeeper.grant_refusal(call holdkeeper.call, budget holdkeeper.budget, at timestamptz)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    subject CONSTANT text := 'Budget ' || to_json(call.tenant);
    problem text := holdkeeper.terms_problem(call.terms, '{expires, priority, category}');
    some_term CONSTANT text := CASE WHEN problem IS NULL THEN (
        SELECT min(key) FROM jsonb_object_keys(jsonb_strip_nulls(call.terms)) key) END;
BEGIN
    problem := coalesce(problem, CASE
        WHEN NOT budget.prepaid THEN CASE
            WHEN some_term IS NOT NULL
                THEN format('%s is not prepaid, so a grant on it takes no %s.', subject, some_term)
            WHEN budget.cap IS NULL OR budget.settings -> 'caps' @? '$.* ? (@ == "0")' THEN format(
                '%s has %s, so a grant would change nothing; set its cap instead.', subject,
                CASE WHEN budget.cap IS NULL THEN 'no cap' ELSE 'a cap of 0' END) END
        WHEN call.amount < 0 AND some_term IS NOT NULL THEN format('a negative grant takes no %s.', some_term)
        WHEN holdkeeper.expiry_in(call.terms, at) <= at
            THEN format('expires must be in the future, and it is %s now.', holdkeeper.time_text(at))
        WHEN call.reference ^@ holdkeeper.allowance_prefix()
            THEN format('a reference that starts with %s is for allowances.', to_json(holdkeeper.allowance_prefix()))
    END);
    RETURN CASE
        WHEN problem IS NOT NULL THEN holdkeeper.refusal('invalid_input', problem)
        WHEN budget.prepaid AND call.amount > 0 AND holdkeeper.has_most_live_grants(budget, at) THEN holdkeeper.refusal(
            'conflict', subject || ' has 10,000 grants with credit left, which is the limit; end some first.') END;
END $$;

-- An allowance's grants do not count, since nothing can refuse a renewal.
CREATE OR REPLACE FUNCTION holdkeeper.has_most_live_grants(budget holdkeeper.budget, at timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    most CONSTANT integer := 10000;
    account CONSTANT holdkeeper.credit_account := holdkeeper.account_of(budget);
BEGIN
    IF account.last_grant < most THEN
        RETURN false;
    END IF;
    RETURN (SELECT count(*) >= most
            FROM holdkeeper.pay(holdkeeper.lots_of(account), budget.spent - account.used, 0, at) paid, unnest(paid.lots)
            WHERE amount > 0 AND NOT rolls_over AND grant_number > 0);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.find_grant(tenant text, named text) RETURNS holdkeeper.credit_grant
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT made FROM holdkeeper.credit_grant made
            WHERE ARRAY[tenant_id, reference] = ARRAY[tenant, named] COLLATE "C" LIMIT 1);
END $$;

-- How a grant's terms differ from those of the earlier one with its reference, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.terms_difference(call holdkeeper.call) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    earlier CONSTANT jsonb := (holdkeeper.find_grant(call.tenant, call.reference)).terms;
    given CONSTANT jsonb := holdkeeper.grant_terms(call.terms);
BEGIN
    RETURN (SELECT format('with %s %s, not %s', term, holdkeeper.term_text(earlier, term),
                          holdkeeper.term_text(given, term))
            FROM unnest('{expires, priority, category}'::text[]) term
            WHERE earlier -> term IS DISTINCT FROM given -> term LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.credit_answer(status text, budget holdkeeper.budget) RETURNS json
LANGUAGE sql STABLE AS $$ SELECT json_build_object('status', status, 'balance', holdkeeper.balance_json(budget)) $$;

CREATE OR REPLACE FUNCTION holdkeeper.decide_end_grant(call jsonb, budget holdkeeper.budget, at timestamptz)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    ended holdkeeper.credit_grant := holdkeeper.find_grant(budget.tenant_id, call ->> 'reference');
    account CONSTANT holdkeeper.credit_account := holdkeeper.account_of(budget);
    pieces holdkeeper.lot[];
BEGIN
    IF ended.number IS NULL THEN
        RETURN holdkeeper.refusal('invalid_input', format(
            'Budget %s has no grant of credit with the reference %s.', call -> 'tenant', call -> 'reference'));
    ELSIF ended.expires_at <= at THEN
        RETURN holdkeeper.credit_answer('replayed', budget);
    END IF;
    pieces := ARRAY(
        SELECT ROW(grant_number, amount, priority, expires_at, false, arrives_at,
                   CASE WHEN grant_number = ended.number THEN at END)::holdkeeper.lot
        FROM unnest(holdkeeper.lots_of(account)));
    ended.expires_at := at;
    budget := holdkeeper.save_credit(budget, ROW(
        account, ARRAY[ended],
        holdkeeper.new_move('ended', ended.number, 0, at, at) || holdkeeper.lapse_moves(budget, pieces, '{}', at, '{}')
    ), at, call ->> 'actor');
    RETURN holdkeeper.credit_answer('ok', holdkeeper.warned(budget, at));
END $$;

-- The field `credit` of an allowance's audit record. Its keys are sorted, for the hash.
CREATE OR REPLACE FUNCTION holdkeeper.allowance_record(account holdkeeper.credit_account) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN account.allowance IS NOT NULL THEN json_build_object(
        'amount_usd', account.allowance -> 'amount', 'every', account.allowance -> 'every',
        'priority', account.allowance -> 'priority', 'rollover_usd', account.allowance -> 'rollover',
        'start', holdkeeper.time_text(account.starts_at)) END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.decide_allowance(call jsonb, budget holdkeeper.budget, at timestamptz)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    start CONSTANT timestamptz := holdkeeper.to_time(call -> 'terms' -> 'start');
    old CONSTANT holdkeeper.credit_account := holdkeeper.account_of(budget);
    new holdkeeper.credit_account := old;
BEGIN
    new.allowance := holdkeeper.allowance_terms(call -> 'terms');
    IF old.renews_at IS NULL OR old.renewal = 0 THEN  -- there is none, or it has not begun
        new := holdkeeper.with_start(
            new, coalesce(start, CASE WHEN old.renews_at IS NULL THEN at END, old.starts_at), at);
    ELSIF new.allowance IS NOT NULL AND NOT holdkeeper.is_on_schedule(old, start) THEN
        RETURN holdkeeper.refusal('conflict', format(
            'Budget %s has an allowance that runs until %s, and its start cannot move; leave start out, or stop the '
            'allowance and set another after that time.', call -> 'tenant', holdkeeper.time_text(old.renews_at)));
    END IF;
    -- Also when nothing changes, so that a late retry cannot undo a later call.
    INSERT INTO holdkeeper.receipt (op, tenant_id, reference, at)
    VALUES ('set_allowance', budget.tenant_id, call ->> 'reference', at);
    IF (new.allowance, new.renews_at) IS NOT DISTINCT FROM (old.allowance, old.renews_at) THEN
        RETURN holdkeeper.credit_answer('replayed', budget);
    END IF;
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, tenant_id, credit)
    VALUES (at, 'allowance_set', coalesce(call ->> 'actor', 'application'), session_user, budget.tenant_id,
            holdkeeper.allowance_record(new));
    budget := holdkeeper.save_credit(budget, ROW(new, NULL, NULL), at);
    RETURN holdkeeper.credit_answer('ok', holdkeeper.bring_up_to_date(budget, at, true));
END $$;

-- Applies `end_grant` or `set_allowance`, and returns its answer.
CREATE OR REPLACE FUNCTION holdkeeper.change_credit(call jsonb, lock_wait_ms integer) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    tenant CONSTANT text := call ->> 'tenant';
    problem CONSTANT text := coalesce(
        holdkeeper.name_problem('tenant', tenant), holdkeeper.name_problem('reference', call ->> 'reference'),
        holdkeeper.terms_problem(call -> 'terms', '{amount, every, rollover, start, priority, category}'));
    budget holdkeeper.budget;
    at timestamptz;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', problem);
    END IF;
    budget := (holdkeeper.lock_budgets(ARRAY[tenant], lock_wait_ms))[1];
    at := holdkeeper.clock();
    IF budget.tenant_id IS NULL THEN
        RETURN holdkeeper.without_budget(tenant);
    END IF;
    budget := holdkeeper.bring_up_to_date(budget, at, true);
    RETURN CASE
        WHEN EXISTS (SELECT FROM holdkeeper.receipt
                     WHERE (reference, tenant_id, op) = (call ->> 'reference', tenant, call ->> 'op'))
            THEN holdkeeper.credit_answer('replayed', budget)
        WHEN NOT budget.defined THEN holdkeeper.unknown_tenant(tenant)
        WHEN NOT budget.prepaid THEN holdkeeper.refusal('invalid_input', format(
            'Budget %s is not prepaid, so %s is not for it.', to_json(tenant), call ->> 'op'))
        WHEN holdkeeper.is_late((call ->> 'not_after')::double precision) THEN holdkeeper.refusal('busy', NULL)
        WHEN call ->> 'op' = 'end_grant' THEN holdkeeper.decide_end_grant(call, holdkeeper.paid_up(budget, at), at)
        ELSE holdkeeper.decide_allowance(call, holdkeeper.paid_up(budget, at), at) END;
END $$;
