-- How answers are worded. Each is a holdkeeper.result, whose columns the SQL API's page describes.

CREATE OR REPLACE FUNCTION holdkeeper.answer(
    status text, hold holdkeeper.hold, at timestamptz, message text DEFAULT NULL, balance jsonb DEFAULT NULL
) RETURNS holdkeeper.result LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    result holdkeeper.result;
BEGIN
    result.status := status;
    result.hold_id := hold.id;
    result.tenant := hold.tenant_id;
    result.also := hold.also;
    result.reference := hold.idempotency_key;
    result.amount := hold.estimated_usd;
    result.charged := hold.charged;
    result.state := hold.state;
    result.held_at := hold.created_at;
    result.expires_at := hold.expires_at;
    result.settled_at := coalesce(hold.settled_at, hold.reconciled_at);
    result.refund_reason := hold.refund_reason;
    result.metadata := hold.metadata;
    result.ttl_seconds := hold.ttl_seconds;
    result.at := at;
    result.message := message;
    result.balance := balance;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.refusal(status text, message text) RETURNS holdkeeper.result
LANGUAGE sql IMMUTABLE AS $$ SELECT holdkeeper.answer(status, NULL, NULL, message) $$;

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
) RETURNS holdkeeper.result LANGUAGE plpgsql STABLE AS $$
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

CREATE OR REPLACE FUNCTION holdkeeper.unknown_tenant(tenant text) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.refusal('unknown_tenant', format(
        'There is no budget %s; create it with set_budget or `holdkeeper budget set`.', to_json(tenant)))
$$;

-- The answer to a call whose budget or hold is not among the locked rows. `busy` means "send it again", and its
-- message names the budget to wait for.
CREATE OR REPLACE FUNCTION holdkeeper.without_budget(name text) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name)
                THEN holdkeeper.refusal('busy', name) ELSE holdkeeper.unknown_tenant(name) END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.without_hold(hold_id uuid) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.hold WHERE id = hold_id)
                THEN holdkeeper.refusal('busy', NULL)
                ELSE holdkeeper.refusal('unknown_hold', format('There is no hold %s.', hold_id)) END
$$;
