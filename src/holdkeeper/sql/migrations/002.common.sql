-- Version 1's functions that are gone, or have other arguments.
DROP ROUTINE IF EXISTS holdkeeper.wait_for_budgets, holdkeeper.sweep, holdkeeper.is_renewable;

ALTER TABLE holdkeeper.audit_pending ADD credit json, ADD key json;  -- each with its keys in sorted order
