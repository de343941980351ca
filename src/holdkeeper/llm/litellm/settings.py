"""The hook's settings, which come from the proxy's environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from holdkeeper.errors import InvalidInput
from holdkeeper.values import parse_duration

BUDGETS = "HOLDKEEPER_LITELLM_BUDGETS"
UNMETERED = "HOLDKEEPER_LITELLM_UNMETERED"
DEADLINE = "HOLDKEEPER_LITELLM_DEADLINE"

_FIELD = re.compile(r"\{(user_id|team_id|key|end_user|model)\}")


@dataclass(frozen=True)
class Settings:
    templates: tuple[str, ...]
    unmetered: tuple[str, ...]
    deadline_seconds: float

    @classmethod
    def from_environment(cls) -> Self:
        if not _variable("HOLDKEEPER_DATABASE_URL"):
            raise InvalidInput("Set HOLDKEEPER_DATABASE_URL to the ledger's database. DATABASE_URL is LiteLLM's own.")
        if not (deadline_seconds := parse_duration(_variable(DEADLINE) or "10m", DEADLINE)):
            raise InvalidInput(f"{DEADLINE} must be more than 0 seconds.")
        templates = tuple(map(_checked, (_variable(BUDGETS) or "user:{user_id},team:{team_id}").split(",")))
        unmetered = tuple(filter(None, map(str.strip, _variable(UNMETERED).split(","))))
        return cls(templates, unmetered, deadline_seconds)

    def budgets(self, values: Mapping[str, str | None]) -> list[str]:
        """The tenant, and then the other budgets. A name that lacks one of its values is left out."""
        complete = [template for template in self.templates if all(map(values.get, _FIELD.findall(template)))]
        return list(dict.fromkeys(_FIELD.sub(lambda field: str(values[field[1]]), template) for template in complete))

    def lets_through(self, model_or_route: str) -> bool:
        return any(fnmatchcase(model_or_route, pattern) for pattern in self.unmetered)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _checked(template: str) -> str:
    template = template.strip()
    if not template:
        raise InvalidInput(f"{BUDGETS} has an empty name; take out the comma that is too many.")
    if re.search("[{}]", _FIELD.sub("", template)):
        raise InvalidInput(
            f"{BUDGETS} has the name {template!r}; its braces must enclose user_id, team_id, key, end_user or model."
        )
    if template.startswith(("{end_user}", "{model}")):
        raise InvalidInput(
            f"{BUDGETS} has the name {template!r}, with which a client could name any budget; give it a prefix, "
            "as in customer:{end_user} or model:{model}."
        )
    return template
