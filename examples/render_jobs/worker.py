"""Render queued jobs until none is left. Any number of workers may run."""

import time
from dataclasses import dataclass
from uuid import UUID

import typer
from farm import JOB_LOCKS, PRICE_OF_A_FRAME, Connection, connect

from holdkeeper import HoldClosed, Ledger


@dataclass(frozen=True)
class Job:
    id: int
    frames: int
    hold_id: UUID


def claim(db: Connection) -> Job | None:
    """Take the oldest queued job. Lock it before committing, or the policy could see it started and unlocked."""
    with db.transaction():
        row = db.execute(
            """UPDATE jobs SET state = 'started'
               WHERE id = (SELECT id FROM jobs WHERE state = 'queued' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)
               RETURNING id, frames, hold_id"""
        ).fetchone()
        if row is None:
            return None
        job = Job(*row)
        db.execute("SELECT pg_advisory_lock(%s, %s)", [JOB_LOCKS, job.id])
        return job


def render(job: Job, db: Connection, ledger: Ledger, seconds_per_frame: float) -> None:
    with ledger.attach(job.hold_id) as hold:
        for frame in range(1, job.frames + 1):
            if hold.lost:
                raise HoldClosed
            time.sleep(seconds_per_frame)  # the costly work
            # The row first, so that no crash leaves a charge for a frame that is not recorded.
            db.execute("UPDATE jobs SET frames_done = %s WHERE id = %s", [frame, job.id])
            hold.progress(frame * PRICE_OF_A_FRAME)
            print(f"job:{job.id} frame {frame} of {job.frames}", flush=True)
        db.execute("UPDATE jobs SET state = 'done' WHERE id = %s", [job.id])
        hold.settle(job.frames * PRICE_OF_A_FRAME)


def work(seconds_per_frame: float = 0.2) -> None:
    with Ledger() as ledger, connect() as db:
        while job := claim(db):
            try:
                render(job, db, ledger, seconds_per_frame)
            except HoldClosed:
                print(f"job:{job.id} is cancelled: its hold was closed.", flush=True)
            db.execute("SELECT pg_advisory_unlock(%s, %s)", [JOB_LOCKS, job.id])


if __name__ == "__main__":
    typer.run(work)
