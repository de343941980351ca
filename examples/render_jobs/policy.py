"""Tell a dead job from a slow one: by its row and its worker's lock, never by its age."""

from farm import JOB_LOCKS, PRICE_OF_A_FRAME, connect

from holdkeeper import Decision, Hold, Keep, Release, Settle


def decide(hold: Hold) -> Decision:
    with connect() as db, db.transaction():
        job = db.execute("SELECT id, state FROM jobs WHERE hold_id = %s", [hold.id]).fetchone()
        if job is None:
            return Release()  # The row committed with the hold, so it has been deleted since.
        job_id, state = job
        if state == "queued":
            return Keep()
        [(is_worker_gone,)] = db.execute("SELECT pg_try_advisory_xact_lock(%s, %s)", [JOB_LOCKS, job_id])
        if not is_worker_gone:
            return Keep()
        # Read after taking the lock, so that no worker can still add a frame.
        [(frames_done,)] = db.execute("SELECT frames_done FROM jobs WHERE id = %s", [job_id])
        return Settle(frames_done * PRICE_OF_A_FRAME)
