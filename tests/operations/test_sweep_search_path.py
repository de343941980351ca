from support import sql
from support.holds import seed

from holdkeeper import Ledger


def test_a_function_on_the_sweepers_search_path_does_not_replace_a_built_in_one(any_url):
    seed(any_url, 2)
    # An exact match wins over pg_catalog's polymorphic function, wherever it is on the path.
    for signature in ("unnest(uuid[]) RETURNS SETOF uuid", "array_append(uuid[], uuid) RETURNS uuid[]"):
        sql(any_url, f"CREATE FUNCTION public.{signature} LANGUAGE plpgsql AS 'BEGIN RAISE ''a lookalike''; END'")
    with Ledger(any_url) as ledger:
        assert ledger.run_tick().holds_succeeded == 2
