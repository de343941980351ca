-- How answers are worded. Each is a JSON object with the fields of holdkeeper.result, and its amounts as strings.

DROP TYPE IF EXISTS holdkeeper.hold_answer CASCADE;
CREATE TYPE holdkeeper.hold_answer AS (
    status text, hold_id uuid, tenant text, also text[], reference text, amount text, charged text, state text,
    held_at timestamptz, expires_at timestamptz, settled_at timestamptz, refund_reason text, metadata jsonb,
    ttl_seconds double precision, at timestamptz, message text, balance jsonb
);

-- A row becomes JSON a third faster than json_build_object() makes it.
CREATE OR REPLACE FUNCTION holdkeeper.answer(
    status text, hold holdkeeper.hold, at timestamptz, message text DEFAULT NULL, balance jsonb DEFAULT NULL
) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT row_to_json(ROW(
        status, hold.id, hold.tenant_id, hold.also, hold.idempotency_key, hold.estimated_usd, hold.charged, hold.state,
        hold.created_at, hold.expires_at, coalesce(hold.settled_at, hold.reconciled_at), hold.refund_reason,
        hold.metadata, hold.ttl_seconds, at, message, balance)::holdkeeper.hold_answer)
$$;

CREATE OR REPLACE FUNCTION holdkeeper.refusal(status text, message text) RETURNS json
LANGUAGE sql STABLE AS $$ SELECT json_build_object('status', status, 'message', message) $$;

-- NULL if there is no problem.
CREATE OR REPLACE FUNCTION holdkeeper.invalid(subject text, problem text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN problem IS NOT NULL THEN holdkeeper.refusal('invalid_input', subject || ': ' || problem) END;
END $$;

-- The figures of the cap that the row has in its columns.
CREATE OR REPLACE FUNCTION holdkeeper.cap_json(budget holdkeeper.budget) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'tenant', budget.tenant_id,
        'mode', budget.mode,
        'period', budget.period,
        'cap', holdkeeper.amount_text(budget.cap),
        'spent', holdkeeper.amount_text(budget.spent),
        'held', holdkeeper.amount_text(budget.held),
        'available', holdkeeper.amount_text(holdkeeper.available(budget)),
        'period_start', holdkeeper.time_text(holdkeeper.day_start(budget, budget.first_day)),
        'resets_at', holdkeeper.time_text(holdkeeper.resets_at(budget)));
END $$;

-- With several caps, it has each of them under `by_period` too.
CREATE OR REPLACE FUNCTION holdkeeper.balance_json(budget holdkeeper.budget) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF budget.other_caps IS NULL THEN
        RETURN holdkeeper.cap_json(budget);
    END IF;
    RETURN holdkeeper.cap_json(budget) || jsonb_build_object('by_period', (
        SELECT jsonb_object_agg(period, holdkeeper.cap_json(holdkeeper.under_cap(budget, under)))
        FROM holdkeeper.caps_of(budget) under));
END $$;

-- A name that was never used shows its default, and nothing is made.
CREATE OR REPLACE FUNCTION holdkeeper.balance_of(tenant text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    budget holdkeeper.budget;
BEGIN
    IF holdkeeper.name_problem('tenant', tenant) IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', holdkeeper.name_problem('tenant', tenant));
    END IF;
    budget := holdkeeper.as_of(holdkeeper.stored_budget(tenant), holdkeeper.clock(), true);
    RETURN CASE WHEN budget.defined THEN json_build_object('status', 'ok', 'balance', holdkeeper.balance_json(budget))
                ELSE holdkeeper.unknown_tenant(tenant) END;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.over_budget(
    budget holdkeeper.budget, requested numeric, hold holdkeeper.hold, at timestamptz
) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    balance CONSTANT jsonb := holdkeeper.cap_json(budget)
        || jsonb_build_object('requested', holdkeeper.amount_text(requested));
BEGIN
    RETURN holdkeeper.answer(CASE WHEN budget.mode = 'blocked' THEN 'blocked' ELSE 'over_budget' END, hold, at, CASE
        WHEN budget.mode = 'blocked' THEN format('Budget %s is blocked.', balance -> 'tenant')
        WHEN holdkeeper.allows_nothing(budget)
            THEN format('Budget %s has a cap of 0, which allows nothing.', balance -> 'tenant')
        ELSE format(
            'Budget %s has %s available%s (cap %s, spent %s, held %s), too little for %s%s.',
            balance -> 'tenant', balance ->> 'available',
            CASE WHEN budget.other_caps IS NOT NULL THEN ' for the ' || budget.period END, balance ->> 'cap',
            balance ->> 'spent', balance ->> 'held', balance ->> 'requested',
            '; it resets at ' || (balance ->> 'resets_at'))
        END, balance);
END $$;

-- `member` is the budget or default that would count against it.
CREATE OR REPLACE FUNCTION holdkeeper.unknown_tenant(tenant text, member text DEFAULT NULL) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object('status', 'unknown_tenant', 'tenant', tenant, 'message', format(
        '%s no budget %s; create it, or a default that matches its name.',
        coalesce(member || ': there is', 'There is'), to_json(tenant)))
$$;

-- The answer to a call whose budget or hold is not among the locked rows. `busy` means "send it again", and its
-- message names the budget to wait for, if it was a budget.
CREATE OR REPLACE FUNCTION holdkeeper.without_budget(name text) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name)
                  OR (holdkeeper.default_for(name)).prefix IS NOT NULL
                THEN holdkeeper.refusal('busy', name) ELSE holdkeeper.unknown_tenant(name) END
$$;

-- A hold that a call has just found by its reference may have been pruned since. The next attempt finds none.
CREATE OR REPLACE FUNCTION holdkeeper.without_hold(call holdkeeper.call) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN holdkeeper.names_reference(call) OR EXISTS (SELECT FROM holdkeeper.hold WHERE id = call.target)
                THEN json_build_object('status', 'busy', 'message', NULL, 'hold_id', call.target)
                ELSE holdkeeper.refusal('unknown_hold', format('There is no hold %s.', call.target) || coalesce((
                    SELECT format(' Holds that closed before %s may have been pruned; record a late cost or a refund '
                                  'of one with adjust.', holdkeeper.time_text(complete_from))
                    FROM holdkeeper.horizon), '')) END
$$;
