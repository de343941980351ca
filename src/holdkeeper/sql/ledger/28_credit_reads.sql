-- Reading credit: what is stored, with what has come due since.

-- A prepaid budget with its cap at `at`. Its `spent` must be summed.
CREATE OR REPLACE FUNCTION holdkeeper.with_credit(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    account holdkeeper.credit_account := holdkeeper.account_of(budget);
    due holdkeeper.credit_change;
BEGIN
    IF account.due_at <= at OR account.used > budget.spent THEN
        due := holdkeeper.credit_due(budget, at);
        account := due.account;
        SELECT account.cap + coalesce(sum(holdkeeper.cap_change_of(kind, amount)), 0),
               budget.has_kept_credit OR count(*) FILTER (WHERE kind = 'kept') > 0
        INTO account.cap, budget.has_kept_credit FROM unnest(due.moves);
    END IF;
    budget.cap := account.cap;
    budget.renews_at := holdkeeper.next_renewal(account);
END $$;

-- For a budget's row as it is stored. Credit stands still while its budget is deleted.
CREATE OR REPLACE FUNCTION holdkeeper.unstored_credit(budget holdkeeper.budget, at timestamptz)
RETURNS holdkeeper.credit_change LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN budget.prepaid THEN holdkeeper.credit_due(holdkeeper.with_spend_summed(budget, at), at) END;
END $$;

-- The moves that follow a budget's stored ones. They have no ids yet, and come in order.
CREATE OR REPLACE FUNCTION holdkeeper.due_moves(budget holdkeeper.budget, at timestamptz)
RETURNS SETOF holdkeeper.credit_move LANGUAGE plpgsql STABLE AS $$
DECLARE
    due CONSTANT holdkeeper.credit_change := holdkeeper.unstored_credit(budget, at);
    made holdkeeper.credit_move;
BEGIN
    FOREACH made IN ARRAY coalesce(due.moves, '{}') LOOP
        made.tenant_id := budget.tenant_id;
        made.day := made.at AT TIME ZONE (due.account).timezone;
        RETURN NEXT made;
    END LOOP;
END $$;

-- Each of a budget's grants as it is at `at`. The joins are of arrays, for which a nested loop would be quadratic.
CREATE OR REPLACE FUNCTION holdkeeper.grants_of(budget holdkeeper.budget, at timestamptz) RETURNS TABLE (
    number integer, reference text, category text, amount numeric, used numeric, expired numeric, taken_back numeric,
    granted_at timestamptz, expires_at timestamptz, priority integer
) LANGUAGE plpgsql STABLE ROWS 10 SET enable_hashjoin = on SET enable_nestloop = off AS $$
DECLARE
    due CONSTANT holdkeeper.credit_change := holdkeeper.unstored_credit(budget, at);
BEGIN
    RETURN QUERY
    SELECT g.number, g.reference COLLATE "default", g.category, g.amount, g.used + coalesce(more.used, 0),
           g.expired + coalesce(more.expired, 0), g.taken_back + coalesce(more.taken_back, 0), g.granted_at,
           g.expires_at, g.priority
    FROM (SELECT * FROM holdkeeper.credit_grant stored
          WHERE tenant_id = budget.tenant_id AND stored.number > 0
            AND NOT EXISTS (SELECT FROM unnest(due.grants) d WHERE d.number = stored.number)
          UNION ALL SELECT * FROM unnest(due.grants)) g
    LEFT JOIN holdkeeper.totals_by_grant(due.moves) more ON more.number = g.number;
END $$;
