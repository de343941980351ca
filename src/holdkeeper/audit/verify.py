"""Check a stream of records, in constant memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from holdkeeper.audit.record import FIELDS, GENESIS, Head, chain_hash

_FIELDS = frozenset(FIELDS)


@dataclass(frozen=True, slots=True)
class Verification:
    ok: bool
    records: int  # those that are sound, from the start
    head: str
    message: str
    first_bad_seq: int | None = None


@dataclass(frozen=True, slots=True)
class Incomplete:
    """Stands in a stream of records where it ends too early."""

    problem: str


def verify(records: Iterable[object], kept: Head | None = None) -> Verification:
    head = Head(0, GENESIS)

    def broken(seq: int, problem: str) -> Verification:
        return Verification(False, head.seq, str(head), f"The chain breaks at seq {seq}: {problem}.", seq)

    if kept and kept.seq == 0 and kept != head:
        return broken(0, "the kept head is not that of an empty chain")
    for record in records:
        seq = head.seq + 1
        if isinstance(record, Incomplete):
            message = (
                f"The file {record.problem}, as after a failed export; seq {seq} and any later ones are unverified."
            )
            return Verification(False, head.seq, str(head), message, seq)
        if not isinstance(record, dict) or record.keys() != _FIELDS:
            return broken(seq, "this is not a well-formed record")
        if type(record["seq"]) is not int or record["seq"] != seq:
            return broken(seq, "the record is missing or out of place")
        if record["prev_chain"] != head.chain:
            return broken(seq, "it does not follow from the record before it")
        if record["chain"] != chain_hash(record):
            return broken(seq, "its content does not match its hash")
        if kept and kept.seq == seq and kept.chain != record["chain"]:
            return broken(seq, "its hash is not the kept head's, so the chain was rewritten at or before it")
        head = Head(seq, record["chain"])
    if kept and kept.seq > head.seq:
        return broken(head.seq + 1, f"the records end before it, but the kept head is at seq {kept.seq}")
    completeness = (
        f"It matches the kept head at seq {kept.seq}."
        if kept
        else "Completeness is unproven: only --head, with a head kept elsewhere, catches a cut tail or a chain "
        "rewritten from scratch."
    )
    return Verification(True, head.seq, str(head), f"The chain holds: {head.seq} records, head {head}. {completeness}")
