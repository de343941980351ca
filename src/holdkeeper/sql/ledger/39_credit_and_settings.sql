-- What a change of settings, or a deletion, must do about a prepaid budget's credit.

-- What a budget has that keeps it from being deleted, or NULL.
CREATE OR REPLACE FUNCTION holdkeeper.credit_in_the_way(budget holdkeeper.budget, at timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    budget := holdkeeper.as_of(budget, at, false);
    RETURN CASE
        WHEN NOT budget.prepaid THEN NULL
        WHEN budget.renews_at IS NOT NULL THEN 'an allowance; stop that first'
        WHEN budget.has_kept_credit THEN 'credit that open holds have reserved; close those first'
        WHEN budget.cap > budget.spent THEN 'credit; take that back with a negative grant first' END;
END $$;

-- NULL unless the change from `stored` to `new` would drop credit.
CREATE OR REPLACE FUNCTION holdkeeper.credit_refusal(stored holdkeeper.budget, new holdkeeper.budget, at timestamptz)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem CONSTANT text := CASE WHEN NOT new.prepaid THEN holdkeeper.credit_in_the_way(stored, at) END;
BEGIN
    RETURN CASE WHEN problem IS NOT NULL
                THEN holdkeeper.refusal('conflict', format('Budget %s has %s.', to_json(new.tenant_id), problem)) END;
END $$;

-- Comes before new settings are stored. What is due belongs under the old ones, and a deleted budget renews nothing.
-- A large plan would keep its budgets locked too long, so it leaves those that stay prepaid to their next calls.
CREATE OR REPLACE FUNCTION holdkeeper.close_credit_before(budgets holdkeeper.budget[], at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    changed record;
BEGIN
    FOR changed IN
        SELECT stored, new.prepaid FROM unnest(budgets) new,
             LATERAL (SELECT stored FROM holdkeeper.budget stored
                      WHERE tenant_id = new.tenant_id AND prepaid OFFSET 0) old
        WHERE NOT new.prepaid OR cardinality(budgets) <= 200
    LOOP
        PERFORM holdkeeper.caught_up(changed.stored, at);
        UPDATE holdkeeper.credit_account SET renews_at = NULL, due_at = NULL
        WHERE tenant_id = (changed.stored).tenant_id AND NOT changed.prepaid;
    END LOOP;
END $$;
