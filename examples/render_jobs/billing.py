"""Sell credit. What expires soonest is spent first, so packs go last. Every command is safe to repeat."""

import sys
from datetime import timedelta

import typer

from holdkeeper import Balance, HoldkeeperError, Ledger

app = typer.Typer()


@app.command()
def sign_up(customer: str) -> None:
    """Open an account, with a trial of 5 for 14 days."""
    with Ledger() as ledger:
        ledger.set_budget(customer, prepaid=True, warn_below=2)
        show(ledger.grant(customer, 5, reference="trial", expires=timedelta(days=14), category="trial"))


@app.command()
def subscribe(customer: str) -> None:
    """Start the plan: 50 a month, of which up to 25 is carried on."""
    with Ledger() as ledger:
        show(ledger.set_allowance(customer, 50, every="month", rollover=25, category="plan"))


@app.command()
def cancel(customer: str) -> None:
    """End the plan when its month is over."""
    with Ledger() as ledger:
        show(ledger.set_allowance(customer, None))


@app.command()
def buy_pack(customer: str, payment_id: str) -> None:
    """Add 100 that never expires, once for each payment."""
    with Ledger() as ledger:
        show(ledger.grant(customer, 100, reference=f"payment:{payment_id}", category="pack"))


def show(balance: Balance) -> None:
    print(f"{'Nothing changed' if balance.replayed else 'Done'}; {balance.available} is available.")


if __name__ == "__main__":
    try:
        app()
    except HoldkeeperError as refusal:
        sys.exit(str(refusal))
