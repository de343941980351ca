"""Budgets for LLM calls."""
