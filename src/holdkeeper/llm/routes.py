"""Which of a provider's routes are metered, which are free, and which are neither."""

import re

import httpx2

from holdkeeper.errors import InvalidInput
from holdkeeper.llm.bounds import Kind
from holdkeeper.values import printable

# Only the end of a path counts, since each provider has its own beginning.
_METERED: dict[str, Kind] = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/responses/compact": "responses",
    "/embeddings": "embeddings",
    "/messages": "messages",
}
_FREE_POSTS = re.compile(
    r"/(messages/count_tokens|responses/input_tokens|moderations|cancel|oauth/token|chat/completions/[^/]+"
    r"|files|uploads(/[^/]+/(parts|complete))?|conversations(/[^/]+(/items)?)?)$"
)
_PAID_BY_STORAGE = re.compile(r"/(vector_stores|containers)/")


class UnmeteredRoute(InvalidInput):
    """The route may cost money that nothing here can count."""


def kind_of(request: httpx2.Request) -> Kind | None:
    """None for a route that is free."""
    path = request.url.path.rstrip("/")
    if request.method in ("GET", "HEAD", "OPTIONS", "DELETE") and "upgrade" not in request.headers:
        return None
    if request.method == "POST":
        for end, kind in _METERED.items():
            if path.endswith(end):
                return kind
        if _FREE_POSTS.search(path) and not _PAID_BY_STORAGE.search(path):
            return None
    raise UnmeteredRoute(
        f"{request.method} {printable(path[-100:])} may cost money, and only chat completions, responses, embeddings"
        " and messages are metered. Make this call with another client, inside a hold of your own."
    )
