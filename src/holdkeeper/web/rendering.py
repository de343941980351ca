"""Values as the templates show them. Whatever a template prints is made printable, and then escaped."""

import json
import re
from datetime import UTC, datetime
from decimal import Decimal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from holdkeeper.values import format_amount, format_duration, printable, without_passwords


def render(request: Request, template: str, status_code: int = 200, **values: object) -> HTMLResponse:
    # Links are relative, so a page that is saved and passed on does not have the token.
    home = "../" * (request.scope["raw_path"].count(b"/") - 2) or "./"
    page = _templates.get_template(f"{template}.html").render(values, home=home, query=dict(request.query_params))
    return HTMLResponse(page, status_code)


def _shown(value: object) -> object:
    match value:
        case Markup():
            return value
        case Decimal():  # every digit, and at least two places
            whole, _, places = format_amount(value.copy_abs()).partition(".")
            return f"{'-' if value < 0 else ''}{int(whole):,}.{places:0<2}"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    return printable(str(value))


def _percent(part: Decimal, whole: Decimal) -> str:
    """A length in a drawing, kept within it."""
    return f"{min(max(part / whole, Decimal(0)), Decimal(1)) if whole > 0 else 0:.2%}"


def _sentence(text: str) -> Markup:
    """One of holdkeeper's messages, with the commands that it names set as code."""
    parts = re.split(r"`(holdkeeper [a-z -]+)`", printable(without_passwords(text)))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in enumerate(parts))


_templates = Environment(
    loader=PackageLoader("holdkeeper.web"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    decimal=Decimal,
    duration=format_duration,
    json=lambda value: json.dumps(value, ensure_ascii=False),
    percent_of=_percent,
    sentence=_sentence,
)
