-- Version 1's functions that have other arguments.
DROP FUNCTION IF EXISTS holdkeeper.wait_for_budgets;
