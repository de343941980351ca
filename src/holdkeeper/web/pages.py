"""The front page, the search and a hold's page. Each reads its address, asks the reports, and renders."""

from functools import partial
from itertools import chain
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput, UnknownHold
from holdkeeper.reports import browsing, budget_details, budgets, holds
from holdkeeper.reports.pruned import pruning_note
from holdkeeper.reports.search import receipts, trim_unless_exact
from holdkeeper.reports.story import story
from holdkeeper.values import to_hold_id, trim
from holdkeeper.web import address
from holdkeeper.web.address import Page
from holdkeeper.web.rendering import render


def overview(request: Request, database: Database) -> Response:
    if database.kind() == "gateway":
        return render(request, "overview", budgets=None)
    refusing = address.page(request, "refusing", partial(browsing.refusing_budgets, database), size=10)
    listed = address.page(request, "budgets", partial(browsing.all_budgets, database))
    with_figures = partial(browsing.with_figures, database)
    return render(request, "overview", refusing=refusing.mapped(with_figures), budgets=listed.mapped(with_figures))


def search(request: Request, database: Database) -> Response:
    typed = address.required(request, "q")
    if database.kind() == "gateway":
        try:
            return RedirectResponse(f"hold?id={to_hold_id(trim(typed))}")
        except InvalidInput:
            raise UnknownHold("The chain has no references, so on a gateway's database search by id.") from None

    text = trim_unless_exact(database, typed)
    names = list(chain.from_iterable(budgets.matching_names(database, text)))
    found = {
        "holds": address.page(request, "holds", partial(holds.search_holds, database, text)),
        "receipts": address.page(request, "receipts", partial(receipts, database, text)),
        "budgets": address.page(request, "budgets", partial(browsing.named_budgets, database, names)),
    }
    # A whole name leads to its page even if the budget was deleted, or if a thousand others start like it.
    whole_name = text if budget_details.calendar(database, text) else None
    if only := _only_match(found, whole_name):
        return RedirectResponse(only)
    is_found = whole_name or any(page.rows or page.number > 1 for page in found.values())
    found["budgets"] = found["budgets"].mapped(partial(browsing.with_figures, database))
    code = 200 if is_found else 404
    note = "" if is_found else pruning_note(database)
    return render(
        request, "search", code, text=text, whole_name=whole_name, is_found=is_found, pruning_note=note, **found
    )


def _only_match(found: dict[str, Page], whole_name: str | None) -> str | None:
    """The address of a hold or a budget, if the search found nothing else."""
    if found["receipts"].rows or any(page.number > 1 for page in found.values()):
        return None
    names = {row["tenant"] for row in found["budgets"].rows} | ({whole_name} - {None})
    addresses = [f"budget?{urlencode({'tenant': name})}" for name in names]
    addresses += [f"hold?id={row['id']}" for row in found["holds"].rows]
    return addresses[0] if len(addresses) == 1 else None


def hold(request: Request, database: Database) -> Response:
    hold_id = to_hold_id(address.required(request, "id"))
    has_ledger = database.kind() == "ledger"
    matches = holds.search_holds(database, str(hold_id)) if has_ledger else []
    found = next((match for match in matches if match["id"] == hold_id), None)
    steps = story(database, hold_id, has_ledger=has_ledger)
    if not found and not steps:
        problem = (
            f"No hold has the id {hold_id}."
            if has_ledger
            else f"The chain has nothing on {hold_id}. On a gateway's database it records only the holds that expired."
        )
        raise UnknownHold(problem + pruning_note(database))
    return render(
        request,
        "hold",
        id=hold_id,
        hold=found,
        steps=address.page(request, "steps", lambda limit, offset: steps[offset : offset + limit]),
        unsealed=sum(step["seq"] is None for step in steps),
        has_ledger=has_ledger,
    )
