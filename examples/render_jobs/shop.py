"""Take orders for render jobs, against prepaid credit."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from farm import PRICE_OF_A_FRAME, connect

from holdkeeper import HoldkeeperError, Ledger

app = typer.Typer()


@app.command()
def setup() -> None:
    """Create the job table."""
    with connect() as db:
        db.execute(Path(__file__).with_name("schema.sql").read_bytes())


@app.command()
def order(customer: str, frames: Annotated[int, typer.Argument(min=1, max=1_000_000)]) -> None:
    """Queue a job. Its row and its hold commit together, or neither does."""
    with Ledger() as ledger, connect() as db, db.transaction():
        [(job_id,)] = db.execute("INSERT INTO jobs (customer, frames) VALUES (%s, %s) RETURNING id", [customer, frames])
        # No lease: a job may wait for days, and nothing renews it meanwhile.
        hold = ledger.using(db).reserve(customer, frames * PRICE_OF_A_FRAME, ttl=None, reference=f"job:{job_id}")
        db.execute("UPDATE jobs SET hold_id = %s WHERE id = %s", [hold.id, job_id])
    print(f"Queued {hold.reference}, holding {hold.amount}.")


if __name__ == "__main__":
    try:
        app()
    except HoldkeeperError as refusal:
        sys.exit(str(refusal))
