"""`budget show | list | refusals`."""

from datetime import date, timedelta
from itertools import chain, islice
from typing import Annotated

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.budget.setting_options import Mode
from holdkeeper.cli.budget.wording import FIGURES, as_row, columns_in_use, describe, outlook, print_caps
from holdkeeper.cli.holds import print_holds
from holdkeeper.cli.options import Json, Url, day, open_database
from holdkeeper.cli.output import cell, print_fields, print_json, print_json_pages, print_pages, say
from holdkeeper.reports import budgets
from holdkeeper.reports.budgets import BudgetReport
from holdkeeper.reports.credit_outlook import with_outlook
from holdkeeper.values import trim

Prefix = Annotated[str, typer.Option(help="Only budgets whose name starts with this.", show_default=False)]

_DAYS_OF_REFUSALS = 7


def show(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Why is this tenant refused? What is available, what expires or renews next, and the largest open holds."""
    with open_database(url) as database:
        found = with_outlook(database, budgets.explain_budget(database, pasted.tenant(database, tenant)))
        found["counts_against"] = [with_outlook(database, other) for other in found["counts_against"]]
    if as_json:
        print_json(found)
        return
    shown = [found, *found["counts_against"]]
    say(_what_fits(found, shown))
    for budget in shown:
        if budget["mode"] == "observe" and budget["available"] is not None and budget["available"] <= 0:
            say(f"{budget['tenant']} has nothing available, and would refuse if it did not only observe.")
        for sentence in outlook(budget):
            say(sentence)
    say()
    settings = _settings_in_words(found)
    print_fields(settings, *settings)
    say()
    print_caps(shown, "period", *columns_in_use(found["counts_against"], "mode", "label"))
    if found["largest_holds"]:
        say()
        say(f"The largest open holds of {found['binds'] or found['tenant']}:")
        print_holds(found["largest_holds"])


def _what_fits(found: BudgetReport, shown: list[BudgetReport]) -> str:
    if found["refused_by"]:
        return f"Reserves are refused, since {found['refused_by']} {found['refused_because']}."
    for budget in shown:
        if budget["tenant"] == found["binds"]:
            return f"A reserve of up to {cell(budget['available'])} fits, which is what {found['binds']} has available."
    return "No cap is enforced, so any reserve fits."


def _settings_in_words(budget: BudgetReport) -> dict[str, str]:
    words = {"tenant": budget["tenant"]}
    for field in ("label", "mode", "prepaid", "timezone", "also", "warn_at", "warn_below"):
        if budget[field] not in (None, ()) and budget[field] is not False:
            words[field] = budget[field] if field == "label" else describe(field, budget[field])
    if budget["default"] is not None:
        own = ", ".join(field.replace("_", " ") for field in budget["own"] if field != "label")
        words["default"] = repr(budget["default"]) + (f", except for its own {own}" if own else "")
    if not budget["exists"]:
        words["default"] += "; its first use will make this budget"
    return words


def list_budgets(
    prefix: Prefix = "",
    search: Annotated[
        str, typer.Option(metavar="TEXT", help="Only those with this in their name or label.", show_default=False)
    ] = "",
    mode: Annotated[Mode | None, typer.Option(help="Only those in this mode.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Budgets by name, each with the cap that has least available."""
    with open_database(url) as database:
        pages = budgets.budget_pages(
            database, prefix=prefix, containing=trim(search), mode=mode, is_summary=not as_json
        )
        if as_json:
            print_json_pages(pages)
        elif first_pages := list(islice(pages, 2)):
            # Only a short list is known to have no use for these columns.
            more = columns_in_use(first_pages[0], "mode", "label") if len(first_pages) == 1 else ["mode", "label"]
            rows = ([as_row(budget) for budget in page] for page in chain(first_pages, pages))
            print_pages(rows, *FIGURES, "period", "also", *more)
        elif prefix or search or mode:
            say("No budgets match.")
        else:
            say("There are no budgets yet; create one with `holdkeeper budget set acme --cap 100`.")


def refusals(
    first: Annotated[
        str | None, typer.Option("--from", metavar="DAY", help="The first day; a week before the last by default.")
    ] = None,
    last: Annotated[str | None, typer.Option("--to", metavar="DAY", help="The last day; it is included.")] = None,
    prefix: Prefix = "",
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Who is refused? For each budget and day, the calls that it refused, and those that it only observed."""
    # With no --to there is no last day, since a budget's own calendar may be ahead of UTC.
    last_day = date.max if last is None else day(last, "--to")
    with open_database(url) as database:
        if first is None:
            end = budgets.today(database) if last is None else last_day
            first_day = end - min(timedelta(_DAYS_OF_REFUSALS), end - date.min)
        else:
            first_day = day(first, "--from")
        pages = budgets.refusal_pages(database, first_day, last_day, prefix)
        if as_json:
            print_json_pages(pages)
        elif first_page := next(pages, None):
            print_pages(chain([first_page], pages), "tenant", "day", "refused", "observed", "label")
        else:
            until = "on" if last is None else f"to {last_day}"
            say(f"No refusal, real or observed, was counted from {first_day} {until}.")
