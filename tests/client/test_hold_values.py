"""A hold from the database is built without its __init__, and must behave like any other."""

import copy
import pickle
from base64 import b64decode
from dataclasses import FrozenInstanceError, asdict, replace
from decimal import Decimal
from uuid import UUID

import pytest
from support.books import utc

from holdkeeper import Hold, Ledger

PICKLED_BY_0_1 = """
gASV5wAAAAAAAACMEGhvbGRrZWVwZXIubW9kZWyUjARIb2xklJOUKYGUXZQojAR1dWlklIwEVVVJRJSTlCmBlH2UjANpbnSUSwFzYowEYWNtZZQpjANq
b2KUjAdkZWNpbWFslIwHRGVjaW1hbJSTlIwBNZSFlFKUaA+MATCUhZRSlIwEaGVsZJSMCGRhdGV0aW1llIwIZGF0ZXRpbWWUk5RDCgfqBQ8AAAAAAACU
aBeMCHRpbWV6b25llJOUaBeMCXRpbWVkZWx0YZSTlEsASwBLAIeUUpSFlFKUhpRSlEcAAAAAAAAAAE6JTk59lIllYi4="""


def test_it_equals_hashes_copies_and_pickles_like_one_made_by_hand(url):
    with Ledger(url) as ledger:
        reserved = ledger.reserve("acme", 5, ttl=60, metadata={"job": [1]})
        holds = [reserved, ledger.settle(str(reserved.id), 2), ledger.get(reserved.id)]
    for hold in holds:
        by_hand = Hold(**asdict(hold))
        assert (vars(hold), hash(hold), hold.id) == (vars(by_hand), hash(by_hand), reserved.id)
        assert hold == by_hand == replace(hold) == copy.deepcopy(hold) == pickle.loads(pickle.dumps(hold))
        with pytest.raises(FrozenInstanceError):
            hold.amount = 0


def test_one_that_0_1_pickled_still_loads():
    identity, amounts = (UUID(int=1), "acme", (), "job"), (Decimal(5), Decimal(0))
    expected = Hold(*identity, *amounts, "held", utc("2026-05-15"), 0, None, False, None, None, {})
    assert pickle.loads(b64decode(PICKLED_BY_0_1)) == expected
