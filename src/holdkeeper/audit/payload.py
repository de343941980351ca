"""A record as the external writer takes it.

The gateway's writer hashes its input as it comes, and the gateway checks that hash against one spelling of JSON.
A row in any other spelling is stored, and then looks tampered with.
"""

import re
import unicodedata
from importlib.metadata import version

from holdkeeper.audit.export import export_line
from holdkeeper.audit.record import Record, canonical_json

_VERSION = version("holdkeeper")
# The only two characters that Python and the gateway escape differently.
_GATEWAY_ESCAPES = {r"\b": r"\u0008", r"\f": r"\u000c"}


def payload_line(record: Record) -> bytes:
    extra = record["extra"]
    kind = extra["kind"]
    if kind == "ai.hold_expired" and "expires_at" in extra:
        extra = extra | {"expired_at": _gateway_time(extra["expires_at"])}
    payload = {
        # Indented as code, so that a tenant's name is never read as Markdown. It is ASCII, so NFC leaves it exact.
        "body": f"# {kind}\n\nRecord {record['seq']} of holdkeeper's chain:\n\n    {export_line(record)}",
        "meta": {"actor": "holdkeeper", "actor_version": _VERSION, "extra": extra, "kind": kind},
        "path": record["path"],
    }
    text = canonical_json(_in_nfc(payload))
    return re.sub(r"\\.", lambda escape: _GATEWAY_ESCAPES.get(escape[0], escape[0]), text).encode() + b"\n"


def _gateway_time(utc_time: str) -> str:
    """With 0, 3 or 6 decimals, and +00:00 for Z."""
    seconds, point, fraction = utc_time.removesuffix("Z").partition(".")
    return f"{seconds}{point}{fraction}{'0' * (-len(fraction) % 3)}+00:00"


def _in_nfc(value: object) -> object:
    match value:
        case str():
            return unicodedata.normalize("NFC", value)
        case list():
            return [_in_nfc(item) for item in value]
        case dict():
            return {key: _in_nfc(item) for key, item in value.items()}
    return value
