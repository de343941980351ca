"""The roles that a migration grants and revokes. sql/privileges.sql says what each kind may do."""

import json
from collections.abc import Sequence

from holdkeeper.db import schema
from holdkeeper.db.scripts import Scripts
from holdkeeper.db.session import Connection
from holdkeeper.errors import InvalidInput
from holdkeeper.values import to_text

# For each narrow kind: a function that only wider roles may call, and what they can do that it must not.
_BEYOND = {"spender": ("application_right", "make room"), "reader": ("seal", "change the ledger")}
# A role that it can become counts too, inherited or not.
_WIDER_ROLE = """
    SELECT rolname FROM pg_roles
    WHERE pg_has_role(%(role)s::name, oid, 'MEMBER')
      AND (has_function_privilege(oid, %(function)s::regproc, 'EXECUTE')
           OR has_table_privilege(oid, 'holdkeeper.audit_pending', 'INSERT'))
    ORDER BY rolname = %(role)s::name, rolname LIMIT 1"""


class RoleChanges:
    def __init__(self, revoke: Sequence[str], **grants: Sequence[str]) -> None:
        self._revoked = _names(revoke)
        self._granted = {kind: _names(roles) for kind, roles in grants.items()}
        self.names = [*self._revoked, *(name for names in self._granted.values() for name in names)]

    def check(self, connection: Connection, kind: schema.Kind) -> None:
        if self._granted["spender"]:
            schema.check_has_ledger(kind)
        for role in self.names:
            if not connection.execute("SELECT 1 FROM pg_roles WHERE rolname = %s::text", [role]).fetchone():
                raise InvalidInput(f"There is no role {role!r}; create it with CREATE ROLE, then migrate again.")

    def apply(self, connection: Connection, scripts: Scripts) -> None:
        """Also brings the rights of the roles that were granted earlier up to date."""
        for setting, value in {"new_roles": self._granted, "revoked_roles": self._revoked}.items():
            connection.execute("SELECT set_config(%s, %s, true)", [f"holdkeeper.{setting}", json.dumps(value)])
        connection.execute(scripts.privileges())
        for kind in _BEYOND:
            for role in self._granted[kind]:
                _check_is_narrow(connection, role, kind)


def _check_is_narrow(connection: Connection, role: str, kind: str) -> None:
    """Grants only add, so a narrow one on a wide role would promise a limit that is not there."""
    function, ability = _BEYOND[kind]
    found = connection.execute(_WIDER_ROLE, {"role": role, "function": f"holdkeeper.{function}"}).fetchone()
    if not found:
        return
    is_unlimited = "SELECT pg_has_role(%s::name, nspowner, 'MEMBER') FROM pg_namespace WHERE nspname = 'holdkeeper'"
    if connection.execute(is_unlimited, [role]).fetchone() == (True,):
        cause = "as the owner or a superuser; use another role"
    elif found[0] == role:
        cause = "by a wider grant; to replace that, name the role with --revoke too"
    else:
        cause = f"as a member of {found[0]!r}; end that membership"
    raise InvalidInput(f"Nothing was migrated, since {role!r} would be no {kind}: it could still {ability} {cause}.")


def _names(roles: Sequence[str]) -> list[str]:
    return [to_text(role, "a role") for role in ([roles] if isinstance(roles, str) else roles)]
