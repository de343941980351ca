-- How answers are worded. Each is a JSON object with the fields of holdkeeper.result, and its amounts as strings.

CREATE OR REPLACE FUNCTION holdkeeper.answer(
    status text, hold holdkeeper.hold, at timestamptz, message text DEFAULT NULL, balance jsonb DEFAULT NULL
) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'status', status, 'hold_id', hold.id, 'tenant', hold.tenant_id, 'also', hold.also,
        'reference', hold.idempotency_key, 'amount', hold.estimated_usd::text, 'charged', hold.charged::text,
        'state', hold.state, 'held_at', hold.created_at, 'expires_at', hold.expires_at,
        'settled_at', coalesce(hold.settled_at, hold.reconciled_at), 'refund_reason', hold.refund_reason,
        'metadata', hold.metadata, 'ttl_seconds', hold.ttl_seconds, 'at', at, 'message', message, 'balance', balance)
$$;

CREATE OR REPLACE FUNCTION holdkeeper.refusal(status text, message text) RETURNS json
LANGUAGE sql STABLE AS $$ SELECT json_build_object('status', status, 'message', message) $$;

CREATE OR REPLACE FUNCTION holdkeeper.balance_json(budget holdkeeper.budget) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'tenant', budget.tenant_id,
        'cap', holdkeeper.amount_text(budget.cap),
        'spent', holdkeeper.amount_text(budget.spent),
        'held', holdkeeper.amount_text(budget.held),
        'available', holdkeeper.amount_text(holdkeeper.available(budget)),
        'period_start', holdkeeper.time_text(holdkeeper.day_start(budget, budget.first_day)),
        'resets_at', holdkeeper.time_text(holdkeeper.day_start(budget, budget.end_day)));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.over_budget(
    budget holdkeeper.budget, requested numeric, hold holdkeeper.hold, at timestamptz
) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    balance CONSTANT jsonb := holdkeeper.balance_json(budget)
        || jsonb_build_object('requested', holdkeeper.amount_text(requested));
BEGIN
    IF holdkeeper.allows_nothing(budget) THEN
        RETURN holdkeeper.answer('over_budget', hold, at, format(
            'Budget %s has a cap of 0, which allows nothing.', balance -> 'tenant'), balance);
    END IF;
    RETURN holdkeeper.answer('over_budget', hold, at, format(
        'Budget %s has %s available (cap %s, spent %s, held %s), too little for %s%s.',
        balance -> 'tenant', balance ->> 'available', balance ->> 'cap', balance ->> 'spent', balance ->> 'held',
        balance ->> 'requested', '; it resets at ' || (balance ->> 'resets_at')), balance);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.unknown_tenant(tenant text) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.refusal('unknown_tenant', format(
        'There is no budget %s; create it with set_budget or `holdkeeper budget set`.', to_json(tenant)))
$$;

-- The answer to a call whose budget or hold is not among the locked rows. `busy` means "send it again", and its
-- message names the budget to wait for, if it was a budget.
CREATE OR REPLACE FUNCTION holdkeeper.without_budget(name text) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name)
                THEN holdkeeper.refusal('busy', name) ELSE holdkeeper.unknown_tenant(name) END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.without_hold(hold_id uuid) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.hold WHERE id = hold_id)
                THEN json_build_object('status', 'busy', 'message', NULL, 'hold_id', hold_id)
                ELSE holdkeeper.refusal('unknown_hold', format('There is no hold %s.', hold_id)) END
$$;
