-- Version 1's functions that have other arguments.
DROP ROUTINE IF EXISTS holdkeeper.wait_for_budgets, holdkeeper.sweep;
