"""Values as the templates show them. Whatever a template prints has its control characters, then its HTML, escaped."""

import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal, localcontext
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from holdkeeper.values import format_amount, format_duration, printable, without_passwords
from holdkeeper.web import address

_LONGEST_UNBROKEN_AMOUNT = 14
_HUGE_AMOUNT = 10**9
DIGITS = 60  # Python's usual 28 would round a sum of large amounts


def render(request: Request, template: str, status_code: int = 200, /, **values: Any) -> HTMLResponse:
    # Links are relative, so a page that is saved and passed on does not have the token.
    home = "../" * (request.scope["raw_path"].count(b"/") - 2) or "./"
    reading = getattr(request.state, "reading", None)  # None if the database was not read
    page = _templates.get_template(f"{template}.html")
    with localcontext(prec=DIGITS):
        text = page.render(values, home=home, query=address.query(request), reading=reading)
    return HTMLResponse(text, status_code)


def _shown(value: object) -> object:
    match value:
        case Markup():
            return value
        case Decimal():
            return _digits(value)
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    return printable(str(value))


def _digits(amount: Decimal) -> str:
    """Every digit, and at least two places."""
    whole, _, places = format_amount(amount.copy_abs()).partition(".")
    return f"{'-' if amount < 0 else ''}{int(whole):,}.{places:0<2}"


def _amount(amount: Decimal, *, signed: bool = False) -> Markup:
    """For a column. A long one may wrap at its point, and a huge one makes its table give up columns."""
    text = ("+" if signed and amount > 0 else "") + _digits(amount)
    if len(text) <= _LONGEST_UNBROKEN_AMOUNT:
        return Markup.escape(text)
    size = "long huge" if amount.copy_abs() >= _HUGE_AMOUNT else "long"
    return Markup('<span class="%s">%s<wbr>.%s</span>') % (size, *text.split("."))


def _percent(part: Decimal, whole: Decimal) -> str:
    """A length in a drawing, kept within it."""
    return f"{min(max(part / whole, Decimal(0)), Decimal(1)) if whole > 0 else 0:.2%}"


def _sentence(text: str) -> Markup:
    """One of holdkeeper's messages, with the commands that it names set as code."""
    parts = re.split(r"`(holdkeeper [a-z -]+)`", printable(without_passwords(text)))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in enumerate(parts))


def _link(path: str, *queries: dict[str, object], **more: object) -> str:
    """An address with these queries merged. A value of None takes its key out."""
    merged = {key: value for query in (*queries, more) for key, value in query.items()}
    return f"{path}?{urlencode({key: value for key, value in merged.items() if value is not None})}"


_templates = Environment(
    loader=PackageLoader("holdkeeper.web"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=_link, timedelta=timedelta)
_templates.filters.update(
    amount=_amount,
    counted=lambda number, noun="": f"{number:,} {noun}{'s' if noun and number != 1 else ''}".strip(),
    decimal=Decimal,
    duration=format_duration,
    json=lambda value: json.dumps(value, ensure_ascii=False),
    percent_of=_percent,
    sentence=_sentence,
    utc_day=lambda moment: moment.astimezone(UTC).date(),
)
