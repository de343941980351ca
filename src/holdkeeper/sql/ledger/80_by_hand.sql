-- Holds that are inserted with plain SQL count as held and are audited, but no budget can refuse them.

CREATE OR REPLACE FUNCTION holdkeeper.complete_inserted_hold() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    problem CONSTANT text := coalesce(
        holdkeeper.name_problem('tenant_id', NEW.tenant_id),
        holdkeeper.name_problem('idempotency_key', NEW.idempotency_key),
        holdkeeper.amount_problem('estimated_usd', NEW.estimated_usd),
        CASE WHEN NEW.state NOT IN ('held', 'reconciled', 'refunded', 'expired')
             THEN 'state must be held, reconciled, refunded or expired.' END,
        CASE WHEN NEW.created_at NOT BETWEEN '0002-01-01' AND '9999-01-01'
             THEN 'created_at must be a real date; leave it out for the present time.' END,
        CASE WHEN NEW.expires_at NOT BETWEEN '0002-01-01' AND '9999-01-01'
             THEN 'expires_at must be a real date; leave it NULL for a hold that no clock closes.' END);
BEGIN
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION USING MESSAGE = problem, ERRCODE = 'check_violation';
    END IF;
    NEW.estimated_usd := holdkeeper.rounded(NEW.estimated_usd);
    NEW.first_amount := NEW.estimated_usd;
    NEW.created_at := coalesce(NEW.created_at, holdkeeper.clock());
    NEW.also := (holdkeeper.reach(ARRAY[NEW.tenant_id COLLATE "default"]))[2:];
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER complete_inserted_hold BEFORE INSERT ON holdkeeper.hold
    FOR EACH ROW WHEN (NEW.by_hand) EXECUTE FUNCTION holdkeeper.complete_inserted_hold();

-- Once for a statement, so that a bulk insert writes each budget's row once.
CREATE OR REPLACE FUNCTION holdkeeper.count_inserted_holds() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM inserted WHERE by_hand LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    INSERT INTO holdkeeper.budget (tenant_id, held)
    SELECT name COLLATE "C", sum(holdkeeper.reserved(hold::holdkeeper.hold))
    FROM inserted hold, unnest(holdkeeper.budgets_of(hold::holdkeeper.hold)) name
    WHERE by_hand GROUP BY 1 ORDER BY 1
    ON CONFLICT (tenant_id) DO UPDATE SET held = budget.held + excluded.held;

    INSERT INTO holdkeeper.audit_pending
        (at, kind, actor, role, tenant_id, also, hold_id, state, amount, held_change, charge, expires_at)
    SELECT holdkeeper.clock(), 'hold_reserved', 'insert', session_user, tenant_id, also, id, state, estimated_usd,
           holdkeeper.reserved(hold::holdkeeper.hold), 0, expires_at
    FROM inserted hold WHERE by_hand AND state = 'held';
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER count_inserted_holds AFTER INSERT ON holdkeeper.hold
    REFERENCING NEW TABLE AS inserted FOR EACH STATEMENT EXECUTE FUNCTION holdkeeper.count_inserted_holds();
