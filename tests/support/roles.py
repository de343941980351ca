"""Databases whose owner is no superuser, with a role of each kind."""

import secrets
from urllib.parse import urlsplit

import psycopg
from psycopg.sql import SQL, Identifier

from holdkeeper import Ledger
from support.databases import GATEWAY_SQL, sql

PASSWORD = secrets.token_hex(16)
ROLES = ("owner", "app", "daemon", "spender", "reader", "other")


def administer(url, statement, *names):
    """Run a statement in which each `{}` is one of `names`, quoted."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(SQL(statement).format(*map(Identifier, names)))


class Site:
    """Each of `ROLES` is an attribute with a URL of a new database, and `names` has their roles."""

    def __init__(self, server, kind="ledger", spelling="{}"):
        self.server, self.kind = server, kind
        self.admin = server.create_database()
        self.database = urlsplit(self.admin).path[1:]
        self.names = {role: spelling.format(f"{role}_{secrets.token_hex(4)}") for role in ROLES}
        for name in self.names.values():
            administer(self.admin, f"CREATE ROLE {{}} LOGIN PASSWORD '{PASSWORD}'", name)
        self.owner, self.app, self.daemon, self.spender, self.reader, self.other = map(self.url_of, self.names.values())
        administer(self.admin, "ALTER DATABASE {} OWNER TO {}", self.database, self.names["owner"])
        if kind == "gateway":
            sql(self.owner, GATEWAY_SQL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.drop_database(self.admin)

    def url_of(self, name):
        return self.server.url_for(self.database, name, PASSWORD)

    def grant(self, kinds=("app", "daemon", "spender", "reader")):
        kinds = [kind for kind in kinds if (kind, self.kind) != ("spender", "gateway")]
        with Ledger(self.owner) as ledger:
            ledger.migrate(**{f"grant_{kind}": [self.names[kind]] for kind in kinds})
        return self

    def upgrade(self):
        """Migrate as a release with changed functions would, naming no role."""
        sql(self.owner, "UPDATE holdkeeper.installation SET functions_sha256 = ''")
        with Ledger(self.owner) as ledger:
            ledger.migrate()

    def give_everything_by_default(self):
        for objects in ("TABLES", "SEQUENCES", "ROUTINES", "SCHEMAS", "TYPES"):
            grant = f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {objects} TO PUBLIC"
            administer(self.owner, grant + ", {}" * len(ROLES[1:]), *(self.names[role] for role in ROLES[1:]))
