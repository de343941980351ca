"""`check` works every figure of credit out again."""

import psycopg
from support.books import problems, spend
from support.credit import DAY, day

from holdkeeper.db.scripts import FOLDER, numbered_files
from holdkeeper.testing import set_clock

TAMPERINGS = {
    "UPDATE credit_grant SET amount = 51 WHERE number = 1": "has grant 1 with 51 granted, but its moves add up to 50",
    "UPDATE credit_grant SET live = live + 1": "but its parts add up to",
    "UPDATE credit_grant SET used = used + expired, expired = 0": "expired, but its moves add up to",
    "UPDATE credit_grant SET live = live + taken_back, taken_back = 0": "0 taken back, but its moves add up to 7",
    "UPDATE credit_grant SET expires_at = NULL WHERE number = 2": "has grant 2 on other terms",
    "UPDATE credit_grant SET expires_at = expires_at + '1 day' WHERE is_renewal": "on other terms",
    "UPDATE credit_grant SET priority = 1 WHERE number = 2": "has grant 2 on other terms",
    "UPDATE credit_grant SET reference = 'other' WHERE number = 2": "under a reference that it was not made with",
    "DELETE FROM credit_grant WHERE number = 2": "has grant 2 with 0 granted",
    "DELETE FROM credit_move WHERE kind = 'expired'": "has lost a move of credit: 10 expired at 2026-01-15T12:00:00Z",
    "UPDATE credit_move SET day = day + 31 WHERE kind = 'used'": "has an unrecorded move of credit: 30 used",
    "UPDATE credit_move SET id = -id WHERE kind = 'used'": "has lost a move of credit: 30 used",
    "DELETE FROM credit_draw": "30 used, but its draws add up to 0",
    "UPDATE kept_credit SET hold_id = gen_random_uuid()": "keeps 10 of credit for hold",
    "UPDATE credit_account SET cap = cap + 1": "has credit granted",
    "UPDATE credit_account SET used = 0": "has credit used 0, but its audit records add up to 30",
    "UPDATE credit_account SET to_take_back = 1": "has credit to take back 1",
    'UPDATE credit_account SET allowance = allowance || \'{"amount": "900"}\'': "has another allowance",
    "UPDATE credit_account SET renews_at = renews_at - interval '1 day'": "has another allowance",
    "UPDATE credit_account SET due_at = NULL": "would miss an expiry",
    "DELETE FROM credit_account": "has credit granted 0",
    "UPDATE budget SET current_until = 'infinity'": "would miss an expiry",
    "UPDATE budget SET has_kept_credit = false": "would miss an expiry",
    "DELETE FROM receipt WHERE amount < 0": "has lost the receipt for the grant",
}


def test_check_catches_each_tampering_with_credit(ledger, url, acct):
    ledger.grant("acct", 50, reference="trial", expires=14 * DAY)
    ledger.grant("acct", 100, reference="pack", expires=400 * DAY)
    ledger.set_allowance("acct", 20, rollover=30)
    spend(ledger, 30, "acct")
    ledger.reserve("acct", 10, ttl=None)
    set_clock(ledger, day(70))
    ledger.grant("acct", -7)
    assert problems(url) == []
    checks = [file.read_text("utf-8") for file in numbered_files(FOLDER / "check")]
    with psycopg.connect(url, options="-c search_path=holdkeeper -c jit=off") as connection:
        for tampering, expected in TAMPERINGS.items():
            connection.execute(tampering)
            found = [problem for check in checks for _, problem in connection.execute(check)]
            connection.rollback()
            assert any(expected in problem for problem in found), (tampering, found)
