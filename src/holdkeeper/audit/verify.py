"""Check a stream of records, in constant memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from holdkeeper.audit.record import EMPTY, FIELDS, Head, chain_hash

_FIELDS = frozenset(FIELDS)
_OUT_OF_PLACE = "the record is missing or out of place"


@dataclass(frozen=True, slots=True)
class Verification:
    ok: bool
    records: int  # those that are sound, from the first that is there
    head: str
    message: str
    first_bad_seq: int | None = None


@dataclass(frozen=True, slots=True)
class Incomplete:
    """Stands in a stream of records where it ends too early."""

    problem: str


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """One step of pruning, as its record states it."""

    cut: Head
    archive: str | None
    archive_sha256: str | None


def noting_checkpoints(records: Iterable[Any], found: dict[int, Checkpoint]) -> Iterator[object]:
    """Pass the records on, and put the checkpoints among them into `found`, by number."""
    for record in records:
        with suppress(KeyError, TypeError, ValueError):  # a malformed record is for the verifier to report
            if record["extra"]["kind"] == "ai.checkpoint":
                stated = record["extra"]["checkpoint"]
                cut = Head(int(stated["cut_seq"]), stated["cut_chain"])
                found[int(stated["number"])] = Checkpoint(cut, stated.get("archive"), stated.get("archive_sha256"))
        yield record


def with_start(records: Iterable[object]) -> tuple[Head | None, Iterator[object]]:
    """The head that the first record claims to follow, if there is one, and all the records."""
    records = iter(records)
    first = list(islice(records, 1))
    match first:
        case [{"seq": int(seq), "prev_chain": str(previous)}] if seq > 1:
            with suppress(ValueError):
                return Head(seq - 1, bytes.fromhex(previous).hex()), chain(first, records)
    return EMPTY if first else None, chain(first, records)


def verify(records: Iterable[object], kept: Head | None = None) -> Verification:
    """The records must begin at seq 1, or else at a cut that a checkpoint among them states."""
    checkpoints: dict[int, Checkpoint] = {}
    claimed, records = with_start(noting_checkpoints(records, checkpoints))
    start = claimed or EMPTY
    found = verify_from(start, records, kept)
    if start == EMPTY:
        return found

    after_break = sum(1 for _ in records)  # this reads on, for the checkpoints
    if not found.ok and not after_break:  # as in an export that stopped before its checkpoint
        return found
    cuts = [checkpoint.cut for checkpoint in checkpoints.values()]
    if start not in cuts:
        earlier = max((cut for cut in cuts if cut.seq <= start.seq), key=lambda cut: cut.seq, default=EMPTY)
        return _broken(earlier, earlier, f"{_OUT_OF_PLACE}, and no checkpoint says that it was pruned")
    if not found.ok:
        return found
    if kept and 0 < kept.seq < start.seq:
        problem = f"The kept head is at seq {kept.seq}, which has been pruned; add --archive DIR, or give a later head."
        return replace(found, ok=False, message=problem)
    return replace(found, message=f"{found.message} Records up to seq {start.seq} have been pruned.")


def verify_from(start: Head, records: Iterable[object], kept: Head | None = None) -> Verification:
    """Check records that must follow `start`. A kept head from before that is passed over."""
    head = start
    if kept and kept.seq == 0 and kept != EMPTY:
        return _broken(start, head, "the kept head is not that of an empty chain", 0)
    rewritten = "its hash is not the kept head's, so the chain was rewritten at or before it"
    if kept and kept.seq == start.seq and kept != start:
        return _broken(start, head, rewritten, start.seq)
    for record in records:
        seq = head.seq + 1
        if isinstance(record, Incomplete):
            message = (
                f"The file {record.problem}, as after a failed export; seq {seq} and any later ones are unverified."
            )
            return Verification(False, head.seq - start.seq, str(head), message, seq)
        if not isinstance(record, dict) or record.keys() != _FIELDS:
            return _broken(start, head, "this is not a well-formed record")
        if type(record["seq"]) is not int or record["seq"] != seq:
            return _broken(start, head, _OUT_OF_PLACE)
        if record["prev_chain"] != head.chain:
            return _broken(start, head, "it does not follow from the record before it")
        if record["chain"] != chain_hash(record):
            return _broken(start, head, "its content does not match its hash")
        if kept and kept.seq == seq and kept.chain != record["chain"]:
            return _broken(start, head, rewritten)
        head = Head(seq, record["chain"])
    if kept and kept.seq > head.seq:
        return _broken(start, head, f"the records end before it, but the kept head is at seq {kept.seq}")
    return sound(head.seq - start.seq, head, kept)


def sound(count: int, head: Head, kept: Head | None) -> Verification:
    completeness = (
        f"It matches the kept head at seq {kept.seq}."
        if kept
        else "Completeness is unproven: only --head, with a head kept elsewhere, catches a cut tail or a chain "
        "rewritten from scratch."
    )
    return Verification(True, count, str(head), f"The chain holds: {count} records, head {head}. {completeness}")


def _broken(start: Head, head: Head, problem: str, seq: int | None = None) -> Verification:
    """By default the break is at the record after `head`."""
    seq = head.seq + 1 if seq is None else seq
    return Verification(False, head.seq - start.seq, str(head), f"The chain breaks at seq {seq}: {problem}.", seq)
