"""The format of a record. The database seals; this is the second, independent statement of the hash."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from holdkeeper.errors import InvalidInput

Record: TypeAlias = dict[str, Any]

FIELDS = ("seq", "ts_ns", "op", "path", "extra", "prev_chain", "chain")
GENESIS = "0" * 64

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


@dataclass(frozen=True, slots=True)
class Head:
    """The end of the chain at some moment. Kept elsewhere, it proves all that came before."""

    seq: int
    chain: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.chain}"

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", text.strip().lower())
        if not found:
            raise InvalidInput(
                "A head is SEQ:HASH, with a hash of 64 hex digits; take it from `holdkeeper audit head`."
            )
        return cls(int(found[1]), found[2])


EMPTY = Head(0, GENESIS)


def chain_hash(record: Record) -> str:
    body = {key: value for key, value in record.items() if key != "chain"}
    text = canonical_json(body).encode(errors="surrogatepass")
    return hashlib.sha256(text + bytes.fromhex(record["prev_chain"])).hexdigest()
