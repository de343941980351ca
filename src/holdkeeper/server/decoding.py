"""Read a request's JSON and its address strictly: whatever could be understood in two ways is refused."""

import json
from decimal import Decimal
from typing import Any, NoReturn
from urllib.parse import parse_qsl, unquote_to_bytes

from pydantic import TypeAdapter, ValidationError

from holdkeeper.server.problems import Problem, quoted


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(name for name, _ in pairs if fields.pop(name, pairs) is pairs)
        raise Problem("invalid_input", f"{quoted(repeated)} is given twice; give it once.")
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise Problem("invalid_input", f"The body has {name}, which is not JSON.")


_decode = json.JSONDecoder(
    parse_float=Decimal, parse_constant=_refuse_constant, object_pairs_hook=_without_repeats
).decode


def read_json(body: bytes) -> object:
    """Numbers with a fraction or an exponent become Decimals. No body is the same as `{}`."""
    try:
        return _decode(body.decode()) if body else {}
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Problem("invalid_input", f"The body is not JSON in UTF-8 ({error}).") from None
    except RecursionError:
        raise Problem("invalid_input", "The body is nested too deeply.") from None
    except (ValueError, ArithmeticError):
        raise Problem("invalid_input", "The body has a number with too many digits or too large an exponent.") from None


def read_query(query: bytes) -> dict[str, str]:
    try:
        return _without_repeats(parse_qsl(query.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeDecodeError:
        raise Problem("invalid_input", "The query must be percent-encoded UTF-8.") from None


def read_segment(segment: bytes) -> str:
    try:
        return (unquote_to_bytes(segment) if b"%" in segment else segment).decode()
    except UnicodeDecodeError:
        raise Problem("invalid_input", "The path must be percent-encoded UTF-8.") from None


def validated(shape: TypeAdapter[Any], given: object, what: str) -> Any:
    """`what` is "field" or "query parameter"."""
    try:
        return shape.validator.validate_python(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    name = quoted(".".join(map(str, first["loc"])))
    if first["type"] == "dict_type" and not first["loc"]:
        detail = "The body must be a JSON object."
    elif first["type"] == "missing":
        detail = f"The {what} {name} is required."
    elif first["type"] == "extra_forbidden":
        detail = f"There is no {what} {name} here."
    else:
        detail = f"The {what} {name} is not acceptable: {first['msg'].removeprefix('Value error, ')}."
    raise Problem("invalid_input", detail)
