"""A route is a function whose signature says what it takes and gives, as in FastAPI, which writes their document.

They are found and called here, since FastAPI's own way reads numbers as floats, takes an encoded slash for a real one,
and costs about as much as the ledger's whole call.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, NotRequired, TypeAlias

from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict

from holdkeeper.server.bodies import Nothing
from holdkeeper.server.decoding import read_json, read_query, read_segment, validated
from holdkeeper.server.problems import Code, Problem

Endpoint: TypeAlias = Callable[..., Awaitable[object]]
Needs: TypeAlias = Literal["no key", "any key", "spend", "read", "manage"]

_PARAMETER_PLACE = 3  # as in /v1/holds/{id}; no route has a parameter elsewhere
_NO_BODY = TypeAdapter(Nothing)


class Route:
    """`refusals` are those that it can give beyond the ones that every route can."""

    def __init__(
        self, method: str, path: str, needs: Needs, endpoint: Endpoint, *refusals: Code, is_estimate: bool = False
    ) -> None:
        self.method = method
        self.path = path
        self.needs = needs
        self.endpoint = endpoint
        self.refusals = refusals
        self.is_estimate = is_estimate
        self.operation = endpoint.__name__
        self.path_parameter = path.partition("{")[2].partition("}")[0]
        # URL parsers drop `.` and `..` from a path, and some proxies refuse an encoded slash.
        self.takes_name_in_query = self.path_parameter in ("tenant", "prefix")

        parameters = dict(inspect.signature(endpoint).parameters)
        body = parameters.pop("body", None)
        self._body = body and TypeAdapter(body.annotation)
        in_query = [given for name, given in parameters.items() if name not in ("access", self.path_parameter)]
        self._query = _shape_of(in_query)
        self._has_query = bool(in_query)

    def arguments(self, segment: bytes, query_string: bytes, body: bytes) -> dict[str, Any]:
        """The endpoint's, but for `access`."""
        arguments: dict[str, Any] = {self.path_parameter: read_segment(segment)} if self.path_parameter else {}
        if query_string or self._has_query:
            query = read_query(query_string)
            if self.takes_name_in_query and "name" in query:
                if segment != b"-":
                    raise Problem("invalid_input", 'With the query parameter "name", put - for the name in the path.')
                arguments[self.path_parameter] = query.pop("name")
            arguments |= validated(self._query, query, "query parameter")
        if self._body:
            arguments["body"] = validated(self._body, read_json(body), "field")
        elif body:
            validated(_NO_BODY, read_json(body), "field")
        return arguments


def _shape_of(parameters: list[inspect.Parameter]) -> TypeAdapter[Any]:
    fields = {
        given.name: given.annotation if given.default is given.empty else NotRequired[given.annotation]
        for given in parameters
    }
    return TypeAdapter(with_config(ConfigDict(extra="forbid"))(TypedDict("Query", fields)))  # type: ignore[operator]


class Routes(list[Route]):
    def add(
        self, method: str, path: str, needs: Needs, *refusals: Code, is_estimate: bool = False
    ) -> Callable[[Endpoint], None]:
        return lambda endpoint: self.append(Route(method, path, needs, endpoint, *refusals, is_estimate=is_estimate))


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._by_path: dict[bytes, dict[str, Route]] = {}
        for route in routes:
            path = route.path.replace(f"{{{route.path_parameter}}}", "*").encode()
            self._by_path.setdefault(path, {})[route.method] = route
            if not route.path.endswith(("{tenant}", "{prefix}")):  # a name may itself end in a slash
                self._by_path[path + b"/"] = self._by_path[path]

    def find(self, method: str, raw_path: bytes) -> tuple[Route, bytes]:
        """The route, and the part of the path that is its parameter, still encoded."""
        segment = b""
        if (methods := self._by_path.get(raw_path)) is None or b"*" in raw_path:
            segments = raw_path.split(b"/")
            if len(segments) > _PARAMETER_PLACE:
                segment, segments[_PARAMETER_PLACE] = segments[_PARAMETER_PLACE], b"*"
            methods = self._by_path.get(b"/".join(segments))
        if methods is None:
            raise Problem("not_found", "There is no such route; /openapi.json lists them. In a name, write / as %2F.")
        if route := methods.get("GET" if method == "HEAD" else method):
            return route, segment
        problem = Problem("method_not_allowed", f"This path takes {', '.join(methods)}.")
        problem.headers += f"allow: {', '.join(methods)}\r\n".encode()
        raise problem
