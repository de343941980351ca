"""The OpenAPI document. FastAPI describes the routes' signatures, and this adds what those do not show."""

import json
import re
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeAlias

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from holdkeeper.server import replies
from holdkeeper.server.problems import CODES, MEDIA_TYPE, Code
from holdkeeper.server.routing import Route

Json: TypeAlias = dict[str, Any]

_DESCRIPTION = (
    "A budget ledger: reserve before the work, and settle after it. Amounts go out as strings, and come in as strings "
    "or as numbers, which are read exactly. Every request is safe to repeat."
)
_OF_EVERY_ROUTE: tuple[Code, ...] = (
    "bad_request",
    "too_slow",
    "body_too_large",
    "invalid_input",
    "headers_too_large",
    "internal_error",
    "unavailable",
)
_NAME_IN_QUERY = {
    "name": "name",
    "in": "query",
    "required": False,
    "description": "The name, if the path cannot carry it, as with `..`. The path then has `-` in its place.",
    "schema": {"type": "string"},
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": {"required": True, "schema": {"type": "string"}}},
    503: {"Retry-After": {"required": True, "description": "Seconds.", "schema": {"type": "integer"}}},
}


def describe(routes: Sequence[Route]) -> Json:
    described = [
        APIRoute(route.path, route.endpoint, methods=[route.method], operation_id=route.operation) for route in routes
    ]
    made = get_openapi(title="holdkeeper", version=version("holdkeeper"), description=_DESCRIPTION, routes=described)
    document: Json = json.loads(re.sub(r"\bPage_([A-Za-z]+)_", r"\1Page", json.dumps(made)))

    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Problem"] = TypeAdapter(replies.Problem).json_schema(mode="serialization")
    for name, schema in schemas.items():  # some generators name a type by its title, and each page's is "Page"
        schema["title"] = name
    entry = schemas["Entry"]["properties"]
    del entry["cursor"]  # its page has one
    entry["tenant"]["type"] = entry["reference"]["type"] = ["string", "null"]  # outside the key's prefixes
    for name in ("Hold", "Balance", "Entry"):  # a field with a default in Python is in every reply all the same
        schemas[name]["required"] = list(schemas[name]["properties"])
    for route in routes:
        _complete(document["paths"][route.path][route.method.lower()], route, schemas)
    return document


def _complete(operation: Json, route: Route, schemas: Json) -> None:
    needs = route.needs if route.needs.endswith("key") else f"a key that can {route.needs}"
    operation["description"] += f"\n\nIt needs {needs}."
    if route.takes_name_in_query:
        operation["parameters"].append(_NAME_IN_QUERY)
    for parameter in operation.get("parameters", ()):
        if choices := parameter["schema"].pop("anyOf", None):  # the usual form; an address has no null
            parameter["schema"] |= choices[0]
    if body := operation.get("requestBody"):
        name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        body["required"] = "required" in schemas[name]

    codes = {*_OF_EVERY_ROUTE, *route.refusals}
    if route.path_parameter:
        codes.add("not_found")
    if route.needs != "no key":
        codes |= {"unauthorized", "database_error"}
    if not route.needs.endswith("key"):
        codes.add("forbidden")
    operation["responses"] = {"200": operation["responses"]["200"] | {"description": "OK"}} | _problems(codes)


def _problems(codes: Iterable[Code]) -> Json:
    responses: Json = {}
    for code in filter(set(codes).__contains__, CODES):
        status, meaning = CODES[code]
        content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
        response = responses.setdefault(
            str(status), {"description": f"{HTTPStatus(status).phrase}.", "content": content}
        )
        response["description"] += f" `{code}`: {meaning}"
        if status in _HEADERS_BY_STATUS:
            response["headers"] = _HEADERS_BY_STATUS[status]
    return responses
