"""Budgets and defaults as a TOML file: read one, make the database match it, or write one."""
