"""The pages on a database whose old history is pruned."""

from support.pruning import keep_history, prune


def test_each_page_is_right_or_says_what_was_pruned(ui, url):
    holds = keep_history(url)
    prune(url)
    spend = ui.get("spend?tenant=team&from=&by=tenant")
    assert "53.000000000001" in spend.replace("<wbr>", "")
    assert "Its charges up to 2026-01-01 have been pruned" in spend
    assert "Spend by <bdi>member" in ui.get("spend?tenant=team&from=2026-01-02")
    assert "pruned charges (2)" in ui.get("statement?tenant=acct")
    assert ",pruned,-17,127," in ui.get("statement.csv?tenant=acct")
    assert "<b>Reserved</b>" in ui.get(f"hold?id={holds.open}")
    assert "All of a pruned hold" in ui.get("search?q=ticket")
    for path in (f"hold?id={holds.refunded}", "search?q=gone"):
        assert "before 2026-03-07T12:00:00Z may have been pruned" in ui.get(path, 404)
