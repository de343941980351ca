"""The options that `budget set` and `budget default set` share, and the arguments that they stand for."""

from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any

import typer

from holdkeeper.cli import pasted
from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput
from holdkeeper.reports.settings import CAN_BE_UNSET, PERIODS
from holdkeeper.values import to_amount, trim


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"
    BLOCKED = "blocked"


Cap = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[PERIOD=]AMOUNT",
        help="The most for one period, or unlimited. For several: --cap day=5 --cap month=50. It replaces all caps.",
    ),
]
Period = Annotated[str | None, typer.Option(help="Of a single cap: day, week, month (the default) or lifetime.")]
Timezone = Annotated[str | None, typer.Option(help="Whose calendar, such as Europe/Berlin; UTC by default.")]
Prepaid = Annotated[bool, typer.Option("--prepaid", help="It spends grants of credit, and has no cap.")]
Also = Annotated[
    list[str] | None,
    typer.Option(metavar="TENANT", help="A budget that its holds count against too. Repeatable; '' for none."),
]
ModeOption = Annotated[
    Mode | None, typer.Option(help="To observe is to admit what the caps would refuse, and count it.")
]
Label = Annotated[str | None, typer.Option(help="A name for people; '' for none.")]
WarnAt = Annotated[
    list[str] | None,
    typer.Option(metavar="PERCENT", help="Make an event when so much of a cap is spent. Repeatable; '' for none."),
]
WarnBelow = Annotated[
    str | None, typer.Option(metavar="AMOUNT", help="Make an event when credit falls below this; '' for none.")
]
Unset = Annotated[
    list[str] | None,
    typer.Option(metavar="OPTION", help="Drop what an option set, such as cap or warn-at. Repeatable."),
]

NEEDS_A_CAP = "needs a cap; add --cap AMOUNT, --cap unlimited or --prepaid."


def to_arguments(
    database: Database,
    *,
    cap: list[str] | None,
    period: str | None,
    timezone: str | None,
    prepaid: bool,
    also: list[str] | None,
    mode: Mode | None,
    label: str | None,
    warn_at: list[str] | None,
    warn_below: str | None,
    unset: list[str] | None,
) -> dict[str, Any]:
    """The arguments of `set_budget` or `set_default`, for the options that were given."""
    arguments = _caps(cap or [], trim(period))
    if timezone is not None:
        arguments["timezone"] = trim(timezone)
    if prepaid:
        arguments["prepaid"] = True
    if also:
        arguments["also"] = [pasted.tenant(database, name) for name in also if name]
    if mode:
        arguments["mode"] = mode.value
    if label is not None:
        arguments["label"] = trim(label) or None
    if warn_at:
        arguments["warn_at"] = [to_amount(trim(text).removesuffix("%"), "--warn-at") for text in warn_at if text]
    if warn_below is not None:
        arguments["warn_below"] = to_amount(trim(warn_below), "--warn-below") if warn_below else None
    if unset:
        arguments["unset"] = [_field(trim(name)) for name in unset]
    return arguments


def _caps(texts: list[str], period: str | None) -> dict[str, Any]:
    if len(texts) <= 1 and not any("=" in text for text in texts):
        return ({"cap": _cap(texts[0])} if texts else {}) | ({} if period is None else {"period": period})
    if period is not None:
        raise InvalidInput("--period goes with a single --cap AMOUNT; leave it out with --cap PERIOD=AMOUNT.")
    caps = {}
    for text in texts:
        name, _, amount = map(trim, text.partition("="))
        if name not in PERIODS:
            raise InvalidInput(f"--cap {text!r} needs day, week, month or lifetime in front, as in --cap day=5.")
        if name in caps:
            raise InvalidInput(f"--cap is given twice for the period {name}; keep one of them.")
        caps[name] = _cap(amount)
    return {"caps": caps}


def _cap(text: str) -> Decimal | None:
    return None if trim(text).lower() in ("unlimited", "none") else to_amount(trim(text), "--cap")


def _field(option: str) -> str:
    field = "caps" if option in ("cap", "period") else option.replace("-", "_")
    if field not in CAN_BE_UNSET:
        names = ", ".join("cap" if field == "caps" else field.replace("_", "-") for field in CAN_BE_UNSET)
        raise InvalidInput(f"--unset takes one of {names}, not {option!r}.")
    return field


def check_one_cap_is_meant(arguments: dict[str, Any], periods: list[str]) -> None:
    """Where there are several caps, --cap AMOUNT or --period alone does not say which."""
    if len(periods) > 1 and ("cap" in arguments) != ("period" in arguments):
        example = " ".join(f"--cap {period}=AMOUNT" for period in PERIODS if period in periods)
        raise InvalidInput(f"It has several caps; give all that it should have, as in {example}.")
