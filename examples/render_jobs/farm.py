"""What the shop, the workers and the policy agree on."""

import os
from decimal import Decimal

import psycopg
from psycopg.rows import TupleRow

PRICE_OF_A_FRAME = Decimal("0.25")

# A worker has the advisory lock (JOB_LOCKS, job id) while it renders. PostgreSQL drops it with the worker's connection.
JOB_LOCKS = 1

Connection = psycopg.Connection[TupleRow]


def connect() -> Connection:
    return psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
