-- Storing what calls have decided: a statement for each table, however many calls there are. A lone call has
-- statements of its own, since those for arrays take longer to start.

-- A budget's row keeps the total of its latest quarter, which saves each charge a write. This adds it to quarter_total
-- once `at` is in another quarter. The caller must then start the row's total afresh.
CREATE OR REPLACE FUNCTION holdkeeper.close_quarters(budgets holdkeeper.budget[], at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.quarter_total AS total (tenant_id, starts_at, spent)
    SELECT tenant_id, quarter, quarter_spent FROM unnest(budgets)
    WHERE quarter <> holdkeeper.quarter_of(at) AND quarter_spent <> 0
    ON CONFLICT (tenant_id, starts_at) DO UPDATE SET spent = total.spent + excluded.spent;
    RETURN true;
END $$;

-- Posts and stores a lone reserve, progress, settle or release that gives nothing back. `budgets` are its hold's,
-- locked and not yet changed.
CREATE OR REPLACE FUNCTION holdkeeper.save_alone(
    new holdkeeper.hold, change holdkeeper.change, budgets holdkeeper.budget[], at timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    this_quarter CONSTANT timestamptz := holdkeeper.quarter_of(at);
    after holdkeeper.budget;
    day date;
BEGIN
    IF new.version = 0 THEN
        INSERT INTO holdkeeper.hold (
            id, tenant_id, idempotency_key, estimated_usd, created_at, expires_at, also, ttl_seconds, first_amount,
            first_also, metadata, by_hand, is_unused, is_on_credit)
        VALUES (new.id, new.tenant_id, new.idempotency_key, new.estimated_usd, new.created_at, new.expires_at, new.also,
                new.ttl_seconds, new.first_amount, new.first_also, new.metadata, new.by_hand, new.is_unused,
                new.is_on_credit);
    ELSE
        UPDATE holdkeeper.hold SET
            actual_usd = new.actual_usd, state = new.state, expires_at = new.expires_at,
            reconciled_at = new.reconciled_at, refunded_at = new.refunded_at, refund_reason = new.refund_reason,
            charged = new.charged, settled_at = new.settled_at, version = new.version, is_unused = new.is_unused
        WHERE id = new.id;
        IF change.kind IS NULL THEN  -- it was only renewed
            RETURN true;
        END IF;
    END IF;

    FOREACH after IN ARRAY budgets LOOP
        after := holdkeeper.posted(after, change, at);
        IF after.quarter <> this_quarter AND after.quarter_spent <> 0 THEN
            PERFORM holdkeeper.close_quarters(ARRAY[after], at);
            after.quarter_spent := 0;
        END IF;
        UPDATE holdkeeper.budget SET
            held = after.held, spent = after.spent, warn_from = after.warn_from, used_at = at, quarter = this_quarter,
            quarter_spent = after.quarter_spent + change.charge
        WHERE tenant_id = after.tenant_id;
        CONTINUE WHEN change.charge = 0;

        -- The budget's lock keeps others from inserting the same day, and an upsert is slower.
        day := holdkeeper.local_day(after, at);
        UPDATE holdkeeper.daily_total SET spent_usd = spent_usd + change.charge
        WHERE tenant_id = after.tenant_id AND period = day;
        IF NOT FOUND THEN
            INSERT INTO holdkeeper.daily_total (tenant_id, period, spent_usd)
            VALUES (after.tenant_id, day, change.charge);
        END IF;
        IF after.tenant_id = new.tenant_id THEN
            INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, hold_version, reference, day)
            VALUES (at, new.tenant_id, new.also, trim_scale(change.charge), change.op, new.id, new.version,
                    change.reference, day);
        END IF;
    END LOOP;
    RETURN holdkeeper.record_change(change, at);
END $$;

-- The changes' records and charges, and the budgets as they leave them. `names` are those of the budgets.
CREATE OR REPLACE FUNCTION holdkeeper.save_changes(
    changes holdkeeper.change[], posted holdkeeper.budget[], names text[], at timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    role_name CONSTANT text := session_user;
    this_quarter CONSTANT timestamptz := holdkeeper.quarter_of(at);
    sums numeric[] := array_fill(0, ARRAY[cardinality(names)]);  -- of each budget's charges
    has_charge boolean := false;
    change holdkeeper.change;
    name text;
    slot integer;
    ignored boolean := holdkeeper.close_quarters(posted, at);
BEGIN
    INSERT INTO holdkeeper.audit_pending (
        at, kind, actor, role, policy, tenant_id, also, hold_id, state, expires_at, amount, held_change, charge)
    SELECT at, kind, actor, role_name, policy, budgets[1], budgets[2:], hold_id, state, expires_at, amount, held_change,
           charge
    FROM unnest(changes) WHERE kind IS NOT NULL;

    FOREACH change IN ARRAY changes LOOP
        CONTINUE WHEN change.charge = 0;
        has_charge := true;
        FOREACH name IN ARRAY change.budgets LOOP
            slot := array_position(names, name);
            sums[slot] := sums[slot] + change.charge;
        END LOOP;
        IF change.undone IS NOT NULL THEN
            ignored := holdkeeper.backdate(change, at);
        END IF;
    END LOOP;

    -- Written even when the totals are as they were: a caller at REPEATABLE READ must find the row changed.
    -- With a plain `=`, the planner could choose to read every budget.
    UPDATE holdkeeper.budget SET
        held = new.held, period = new.period, cap = new.cap, spent = new.spent, first_day = new.first_day,
        end_day = new.end_day, other_caps = new.other_caps, warn_from = new.warn_from, used_at = at,
        quarter = this_quarter,
        quarter_spent = CASE WHEN new.quarter = this_quarter THEN new.quarter_spent ELSE 0 END + sums[new.ordinality]
    FROM unnest(posted) WITH ORDINALITY new WHERE budget.tenant_id = ANY (ARRAY[new.tenant_id]);

    IF has_charge THEN
        INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, hold_version, reference, day)
        SELECT at, budgets[1], budgets[2:], trim_scale(charge), op, hold_id, hold_version, reference,
               holdkeeper.local_day(posted[array_position(names, budgets[1])], at)
        FROM unnest(changes) WHERE charge <> 0;

        INSERT INTO holdkeeper.daily_total AS total (tenant_id, period, spent_usd)
        SELECT names[place], holdkeeper.local_day(posted[place], at), sums[place]
        FROM generate_subscripts(sums, 1) place WHERE sums[place] <> 0
        ON CONFLICT (tenant_id, period) DO UPDATE SET spent_usd = total.spent_usd + excluded.spent_usd;
    END IF;
    RETURN true;
END $$;

-- The first `stored_count` are in the table already, and are written if their versions have changed.
CREATE OR REPLACE FUNCTION holdkeeper.save_holds(holds holdkeeper.hold[], stored_count integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF stored_count > 0 THEN
        UPDATE holdkeeper.hold SET
            idempotency_key = new.idempotency_key, estimated_usd = new.estimated_usd, actual_usd = new.actual_usd,
            state = new.state, expires_at = new.expires_at, reconciled_at = new.reconciled_at,
            refunded_at = new.refunded_at, refund_reason = new.refund_reason, charged = new.charged,
            given_back = new.given_back, settled_at = new.settled_at, version = new.version, is_unused = new.is_unused
        FROM unnest(holds[:stored_count]) new
        -- With a plain `=`, the planner could choose to read every hold.
        WHERE hold.id = ANY (ARRAY[new.id]) AND hold.version <> new.version;
    END IF;
    IF stored_count < cardinality(holds) THEN
        INSERT INTO holdkeeper.hold (
            id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
            refunded_at, refund_reason, also, charged, given_back, settled_at, ttl_seconds, first_amount, first_also,
            metadata, version, by_hand, is_unused, is_on_credit)
        SELECT id, tenant_id, idempotency_key, estimated_usd, actual_usd, state, created_at, expires_at, reconciled_at,
               refunded_at, refund_reason, also, charged, given_back, settled_at, ttl_seconds, first_amount, first_also,
               metadata, version, by_hand, is_unused, is_on_credit
        FROM unnest(holds[stored_count + 1:]);
    END IF;
    RETURN true;
END $$;
