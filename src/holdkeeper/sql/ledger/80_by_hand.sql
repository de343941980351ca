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
        CASE WHEN NEW.charged <> 0 OR NEW.given_back <> 0 OR NEW.settled_at IS NOT NULL
             THEN 'charged, given_back and settled_at are set by the ledger; settle the hold to record its cost.' END,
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
    NEW.is_on_credit := EXISTS (
        SELECT FROM holdkeeper.budget WHERE tenant_id = ANY (NEW.tenant_id || NEW.also) AND prepaid);
    PERFORM set_config('holdkeeper.has_inserted_by_hand', 'on', true);
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER complete_inserted_hold BEFORE INSERT ON holdkeeper.hold
    FOR EACH ROW WHEN (NEW.by_hand) EXECUTE FUNCTION holdkeeper.complete_inserted_hold();

-- Once for a statement, so that a bulk insert writes each budget's row once for many holds.
CREATE OR REPLACE FUNCTION holdkeeper.count_inserted_holds() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    names text[];
    call holdkeeper.call;
    hold holdkeeper.hold;
    changes holdkeeper.change[] := '{}';
BEGIN
    names := ARRAY(SELECT DISTINCT unnest(tenant_id || also) COLLATE "C" FROM inserted WHERE by_hand ORDER BY 1);
    IF names = '{}' THEN
        RETURN NULL;
    END IF;
    -- This locks the budgets in order, and gives each unknown tenant a row to total its holds.
    INSERT INTO holdkeeper.budget (tenant_id) SELECT unnest(names)
    ON CONFLICT (tenant_id) DO UPDATE SET held = budget.held WHERE false;
    -- Credit that has lapsed already is not kept for these holds.
    PERFORM holdkeeper.caught_up(budget, at, ARRAY(SELECT id FROM inserted))
    FROM holdkeeper.budget, holdkeeper.clock() at
    WHERE tenant_id = ANY (names) AND prepaid AND NOT holdkeeper.has_current_totals(budget, at);

    call.op := 'reserve';
    call.actor := 'insert';
    FOR hold IN SELECT * FROM inserted WHERE by_hand AND state = 'held' LOOP
        call.amount := hold.estimated_usd;
        changes := array_append(
            changes, holdkeeper.change_of(call, 'hold_reserved', hold.tenant_id || hold.also, NULL, hold));
        IF cardinality(changes) = 1000 THEN
            PERFORM holdkeeper.post_all(changes, holdkeeper.clock());
            changes := '{}';
        END IF;
    END LOOP;
    PERFORM holdkeeper.post_all(changes, holdkeeper.clock());
    RETURN NULL;
END $$;

-- Their budgets are locked already.
CREATE OR REPLACE FUNCTION holdkeeper.post_all(changes holdkeeper.change[], at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    names CONSTANT text[] := ARRAY(SELECT DISTINCT unnest(budgets) FROM unnest(changes));
    locked holdkeeper.budget[] := ARRAY(
        SELECT (SELECT budget FROM holdkeeper.budget WHERE tenant_id = name) FROM unnest(names) name);
    change holdkeeper.change;
    name text;
    slot integer;
BEGIN
    FOREACH change IN ARRAY changes LOOP
        FOREACH name IN ARRAY change.budgets LOOP
            slot := array_position(names, name);
            locked[slot] := holdkeeper.posted(locked[slot], change, at);
        END LOOP;
    END LOOP;
    PERFORM holdkeeper.save_changes(changes, locked, names, at);
END $$;

-- Only an insert by hand turns this setting on, so the ledger's own inserts skip the trigger.
CREATE OR REPLACE TRIGGER count_inserted_holds AFTER INSERT ON holdkeeper.hold
    REFERENCING NEW TABLE AS inserted FOR EACH STATEMENT
    WHEN (current_setting('holdkeeper.has_inserted_by_hand', true) = 'on')
    EXECUTE FUNCTION holdkeeper.count_inserted_holds();
