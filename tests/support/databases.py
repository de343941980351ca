from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from support.waiting import wait_until

GATEWAY_SQL = Path(__file__).with_name("gateway.sql").read_text()


def sql(url, query, *params):
    """Run a query on a connection of its own and commit. Return its rows as tuples, if it has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, params or None)
        return [] if cursor.description is None else cursor.fetchall()


def migrated(url):
    """Give the database holdkeeper's schema, and return its URL."""
    from holdkeeper.db.connection import Database
    from holdkeeper.db.migrate import migrate

    with Database(url) as database:
        migrate(database)
    return url


def with_ports(url, *ports):
    """The same URL on another port, or on several to try in turn."""
    parts = urlsplit(url)
    hosts = ",".join(f"{parts.hostname}:{port}" for port in ports)
    return parts._replace(netloc=f"{parts.username}:{parts.password}@{hosts}").geturl()


def wait_until_alone(url):
    """Until the database has no other client. A connection reports its work to the statistics only as it ends."""
    others = """SELECT FROM pg_stat_activity
                WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"""
    wait_until(lambda: not sql(url, others), what="the other connections to end")


def work_of(url, counter, action):
    """How much `action()` adds to the statistic that the query `counter` reads."""

    def count():
        wait_until_alone(url)
        return int(sql(url, counter)[0][0])

    before = count()
    action()
    return count() - before
