"""A private PostgreSQL server, for demos, development and tests."""

from holdkeeper.local.server import LocalPostgres

__all__ = ["LocalPostgres"]
