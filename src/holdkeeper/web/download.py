"""A statement as a CSV file, sent as it is read."""

from collections.abc import Generator
from contextlib import closing
from datetime import date
from itertools import chain, islice
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from holdkeeper.reports import finance
from holdkeeper.reports.spreadsheet import BYTE_ORDER_MARK, as_rows, csv_lines
from holdkeeper.web import address

_LINES_IN_CHUNK = 1000  # each chunk costs a switch of threads


class _Download(StreamingResponse):
    """Closes its chunks at the end. Starlette leaves them open when the browser goes away."""

    def __init__(self, chunks: Generator[str], name: str) -> None:
        self._chunks = chunks
        # An error in the first chunk still gets its page. A later one cuts the connection, so the download fails.
        start = BYTE_ORDER_MARK + next(chunks)
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}.csv"}
        super().__init__(chain([start], chunks), headers=headers, media_type="text/csv")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._chunks):
            await super().__call__(scope, receive, send)


def download_statement(request: Request) -> StreamingResponse:
    tenant = address.required(request, "tenant")
    first, last = address.days(request)
    name = " ".join(str(part) for part in ("statement", tenant[:50], first, last) if part)
    return _Download(_chunks(request, tenant, first, last), name)


def _chunks(request: Request, tenant: str, first: date | None, last: date | None) -> Generator[str]:
    with request.app.state.open_database() as database:
        entries = finance.whole_statement(database, tenant, first, last)
        lines = csv_lines(as_rows(entries, finance.STATEMENT_COLUMNS), finance.STATEMENT_COLUMNS)
        while chunk := "".join(islice(lines, _LINES_IN_CHUNK)):
            yield chunk
