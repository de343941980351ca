"""An API key is a budget, named by the key's hash. Nothing else records the key.

So no default may match these names: it would give any made-up key a budget.
"""

import hashlib
import secrets
import sys

import typer

from holdkeeper import HoldkeeperError, Ledger


def tenant_of(api_key: str) -> str:
    return "key:" + hashlib.sha256(api_key.encode()).hexdigest()[:32]


def create_key(organisation: str, daily_cap: str) -> None:
    """Print a new key, whose calls count against its own cap and its organisation's."""
    api_key = "hk-" + secrets.token_urlsafe(32)
    try:
        with Ledger() as ledger:
            ledger.set_budget(tenant_of(api_key), cap=daily_cap, period="day", also=[organisation])
    except HoldkeeperError as error:
        sys.exit(str(error))
    print(api_key)


if __name__ == "__main__":
    typer.run(create_key)
