"""Blocks on names that have no budget: followers that were blocked, and whose default was then deleted."""

from collections.abc import Mapping

from holdkeeper.reports.settings import Settings, longest_prefix

BLOCKED_NAMES = """
    SELECT tenant_id FROM holdkeeper.budget
    WHERE own ->> 'mode' = 'blocked' AND NOT EXISTS (SELECT FROM holdkeeper.budgets WHERE tenant = tenant_id OFFSET 0)
    ORDER BY tenant_id
"""


def settings_for_block(name: str, defaults: Mapping[str, Settings]) -> Settings:
    """How a limits file states such a block. A budget needs a cap, so one that no default matches gets a cap of 0."""
    return {"mode": "blocked"} | ({"caps": {"month": "0"}} if longest_prefix(defaults, name) is None else {})
