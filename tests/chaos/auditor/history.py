"""One hold's life, worked out from its records' kinds and stated amounts, by the rules in docs/ledger.md."""

from decimal import Decimal

EXPIRY = ["ai.hold_expired_started", "ai.hold_expired", "ai.hold_expired_completed"]
_CLOSES_AS = {"settled": "reconciled", "released": "refunded", "expired": "expired"}


class History:
    def __init__(self, case):
        self._case = case
        self.state, self.amount, self.charged, self._refunded = None, 0, 0, 0
        self.stages = []  # of (state, amount, charged)
        self.charges = []
        self.changes = []  # of (kind, amount, record)
        for record in case.records:
            if record["kind"] not in (EXPIRY[0], EXPIRY[2]):
                self._apply(record)
        stages = [record["kind"] for record in case.records if record["kind"] in EXPIRY]
        if stages and stages != EXPIRY:
            case.violate("5", f"its expiry is recorded as {stages}")

    def of_kind(self, kind, by_policy=False):
        """The amounts and records of those changes."""
        return [
            (amount, record)
            for found, amount, record in self.changes
            if found == kind and (record.get("actor") == "policy") == by_policy
        ]

    @property
    def _reserved(self):
        return max(self.amount - self.charged, 0) if self.state == "held" else 0

    @property
    def _cost(self):
        return max(self.charged - self._refunded, 0)

    def _apply(self, record):
        violate, kind = self._case.violate, record["kind"].removeprefix("ai.hold_")
        amount, reserved, cost = Decimal(record.get("amount_usd", 0)), self._reserved, self._cost
        is_open = self.state == "held"
        if (kind == "reserved") != (self.state is None):
            violate("5", f"its history has {kind} while it is {self.state}")
        elif not is_open and (kind in ("released", "expired", "resized") or record.get("actor") == "policy"):
            violate("2", f"{kind} when it was {self.state} already")

        if kind == "reserved":
            self.state, self.amount = "held", amount
        elif kind == "resized":
            self.amount = amount
        elif kind == "refunded":
            if is_open or amount > cost:
                violate("3", f"{amount} is refunded of {cost}, while it is {self.state}")
            self._refunded += amount
        elif kind in ("progressed", "settled"):
            if self.of_kind("settled") or (kind == "progressed" and amount <= self.charged):
                violate("3", f"{kind} at {amount}, after {self.charged} was reported")
            self.charged = amount
            self._case.findings.events["late settle"] += kind == "settled" and not is_open
        if is_open:
            self.state = _CLOSES_AS.get(kind, "held")

        held_change = -Decimal(record["refund_amount_usd"]) if kind == "expired" else Decimal(record["held_change_usd"])
        if held_change != self._reserved - reserved:
            violate("1", f"{kind} changes held by {held_change}, not {self._reserved - reserved}")
        if Decimal(record.get("charge_usd", 0)) != self._cost - cost:
            violate("3", f"{kind} charges {record.get('charge_usd')}, not {self._cost - cost}")
        if record.get("state", "expired") != self.state:
            violate("2", f"{kind} leaves it {record.get('state')}, not {self.state}")
        if self._cost != cost:
            self.charges.append(self._cost - cost)
        self.stages.append((self.state, self.amount, self.charged))
        self.changes.append((kind, amount, record))
