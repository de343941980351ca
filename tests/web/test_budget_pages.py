"""A budget's three pages, as someone on support sees them in Chromium."""

from datetime import timedelta

import pytest
from support import sql
from support.books import spend, utc
from support.browsing import follow, region, rows, search, submit, verdict, words
from support.credit import day

from holdkeeper import OverBudget
from holdkeeper.testing import lapse, set_clock


@pytest.mark.parametrize("cap", [500, None])
def test_a_key_whose_team_is_full_says_first_who_refuses_it_and_until_when(page, ledger, cap):
    set_clock(ledger, day(0))
    ledger.set_budget("org", cap=100, warn_at=[80])
    ledger.set_budget("team", cap=None, also=["org"])
    ledger.set_budget("key", cap=cap, also=["team"])
    ledger.adjust("key", 96)
    search(page, "key")
    assert verdict(page) == "Calls of up to 4.00 fit, which is what org has available."

    with pytest.raises(OverBudget):
        ledger.reserve("key", 5, ttl=None)
    page.reload()
    assert verdict(page).startswith("Calls were refused today. Now org refuses any for more than 4.00.")

    ledger.reserve("team", 4, ttl=None)
    page.reload()
    assert verdict(page) == (
        "Calls are refused, since org has nothing available. Of that budget\u2019s monthly cap of 100.00, 96.00 is "
        "spent, and open holds have 4.00. The cap resets in 30d, at 2026-02-01 00:00:00 UTC. "
        "In all, org has refused 1 call today."
    )
    assert f"Available {'404.00' if cap else 'unlimited'} but refused by org" in region(page, "Balance")
    assert page.get_by_role("status").bounding_box()["y"] < page.locator("section").first.bounding_box()["y"]
    follow(page, "holdkeeper")
    assert f"key monthly Refused by org 96.00 0.00 none {'500.00' if cap else 'unlimited'}" in rows(page, "Budgets")

    follow(page, "org")
    assert rows(page, "Refusals") == ["2026-01-01 1 0"]
    assert page.get_by_role("region", name="Warnings").locator("li bdi").all_inner_texts() == [
        "Budget org refused a request for 5, with 4 available of its monthly cap of 100.",
        "Budget org has reached 80% of its monthly cap of 100, with 96 spent.",
    ]


def test_a_follower_shows_each_cap_its_label_mode_default_and_grants(page, ledger, ui):
    ledger.set_budget("company", cap=None)
    ledger.set_default("user:", caps={"day": 5, "month": 50}, also=["company"], mode="observe")
    ledger.set_budget("user:17", label="<i>On-call</i>\u202e", warn_at=[50, 90])
    ledger.adjust("user:17", 8)
    ledger.grant("user:17", 2)
    search(page, "on-CALL")
    assert words(page.locator("h1")) == r"Budget user:17 <i>On-call</i>\u202e"
    daily, monthly = (words(page.get_by_role("group", name=name)) for name in ("Daily cap", "Monthly cap"))
    assert daily.endswith("Over Spent 8.00 Held 0.00 Available -1.00 Cap 7.00 5.00 without grants")
    assert monthly.endswith("15% Spent 8.00 Held 0.00 Available 44.00 Cap 52.00 50.00 without grants")
    for fact in ("Mode Observing", "It follows “user:”, except for its own warn at", "Warns At 50%, 90%"):
        assert fact in region(page, "Balance")
    assert verdict(page) == (
        "Any call fits, since no cap is enforced. Nothing is available in this budget, but it only observes."
    )

    ledger.set_budget("company", mode="blocked")
    page.reload()
    assert verdict(page).startswith("Calls are refused, since company is blocked.")
    assert rows(page, "Also counts against") == ["company monthly Blocked 8.00 0.00 0.00 unlimited"]
    assert "Its first use will make this budget" in ui.get("budget?tenant=user:18")
    assert all(ui.get(f"{path}?tenant=user:18") for path in ("spend", "statement"))
    assert [budget.tenant for budget in ledger.budgets("user:")] == ["user:17"]


def test_members_are_those_that_link_to_it_by_their_own_settings_or_their_defaults(page, ledger):
    for tenant in ("org", "other"):
        ledger.set_budget(tenant, cap=None)
    ledger.set_budget("key", cap=5, also=["org"])
    ledger.set_default("user:", cap=5, also=["org"])
    ledger.set_default("user:guest:", cap=5)
    ledger.set_budget("user:moved", also=["other"])
    for tenant in ("user:1", "user:guest:1", "user:deleted"):
        ledger.adjust(tenant, 1)
    ledger.delete_budget("user:deleted")

    def members():
        search(page, "org")
        names = sorted(row.split()[0] for row in rows(page, "Members"))
        assert names == [budget.tenant for budget in ledger.budgets() if "org" in budget.also]
        return names

    assert members() == ["key", "user:1"]
    ledger.delete_default("user:guest:")
    assert members() == ["key", "user:1", "user:guest:1"]


def test_an_organisations_own_spend_and_its_members_are_apart_and_split_by_any_key(page, ledger):
    ledger.set_budget("org", cap=100)
    ledger.set_budget("key", cap=100, also=["org"])
    spend(ledger, 1, "org")
    spend(ledger, 3, "key", metadata={"model": "large"})
    spend(ledger, 1, "key", metadata={"model": "small", "region": "eu"})
    search(page, "org")
    assert rows(page, "Members") == ["key monthly 4% 4.00 0.00 96.00 100.00"]
    follow(page, "Its own spend and theirs, apart")
    assert "Spent 5.00 Its own 1.00 Its members\u2019 4.00 Charges 3" in region(page, "Spend by day")
    assert rows(page, "Spend by member") == ["key 80% 4.00 2", "Its own 20% 1.00 1"]
    submit(page, "Another metadata key", "region")
    assert rows(page, "Spend by region") == ["Without this key 80% 4.00 2", "eu 20% 1.00 1"]
    follow(page, "Member")
    follow(page, "key")
    assert rows(page, "Spend by model") == ["large 75% 3.00 1", "small 25% 1.00 1"]


def test_a_day_of_the_chart_opens_its_charges_and_those_their_holds(page, ledger):
    ledger.set_budget("acme", cap=100, timezone="Asia/Tokyo")
    for date, amount in [("03-01", 1), ("05-10", 30)]:
        set_clock(ledger, utc(f"2026-{date} 16:00"))  # the next day in Tokyo
        hold = spend(ledger, amount, reference=f"job-{date}")
    set_clock(ledger, utc("2026-05-12 16:00"))
    ledger.refund(hold.id, 10, reference="ticket")
    search(page, "acme")
    follow(page, "Spend")
    chart = page.get_by_role("img", name="Spend by day from 2026-04-14 to 2026-05-13")
    assert chart.locator("title").all_text_contents() == ["2026-05-11: 30.00", "2026-05-13: -10.00"]
    up, down = (bar.bounding_box() for bar in chart.locator(".spent, .given-back").all())
    assert (up["y"] + up["height"], up["height"]) == pytest.approx((down["y"], 3 * down["height"]), abs=1)

    with page.expect_navigation():
        chart.locator(".spent").click()
    assert rows(page, "Statement") == ["Charge job-05-10 2026-05-10 16:00:00 UTC 2026-05-11 in its zone 30.00"]
    follow(page, "job-05-10")
    assert verdict(page) == "It cost 20.00. It was settled at 30.00. Of that, 10.00 was refunded."

    follow(page, "acme")
    follow(page, "Spend")
    follow(page, "All time")
    page.get_by_text("Each day's figure").press("Enter")
    assert page.locator("details dd").all_inner_texts() == ["-10.00", "30.00", "1.00"]
    page.get_by_label("First day").fill("2020-02-29")
    submit(page, "Last day", "2026-05-11")
    assert "Spent 31.00" in region(page, "Spend by day")
    follow(page, "Statement")
    assert [row.split()[1] for row in rows(page, "Statement")] == ["job-05-10", "job-03-01"]


def test_a_prepaid_budget_shows_its_grants_and_its_statement_however_old(page, ledger):
    set_clock(ledger, day(0))
    ledger.set_budget("acct", prepaid=True)
    for number, (reference, amount) in enumerate([("first", 100), ("second", 50), ("chargeback", -20)]):
        set_clock(ledger, day(number))
        ledger.grant("acct", amount, reference=reference)
    set_clock(ledger, day(3))
    spend(ledger, 130, "acct", reference="job")
    set_clock(ledger, day(53))
    search(page, "acct")
    assert verdict(page) == "Calls are refused, since this budget has nothing available. Its credit is 0.00."
    assert rows(page, "Grants") == [
        "second 2026-01-02 12:00:00 UTC 50.00 30.00 0.00 20.00 0.00 never",
        "first 2026-01-01 12:00:00 UTC 100.00 100.00 0.00 0.00 0.00 never",
        "All grants 150.00 130.00 0.00 20.00 0.00",
    ]
    follow(page, "Where did the credit go?")
    assert rows(page, "Where the credit went") == ["No category 0.00 150.00 130.00 0.00 20.00 0.00"]
    assert rows(page, "Statement") == [
        "Charge job 2026-01-04 12:00:00 UTC 130.00 0.00",
        "Taken back chargeback 2026-01-03 12:00:00 UTC -20.00 130.00",
        "Grant second 2026-01-02 12:00:00 UTC +50.00 150.00",
        "Grant first 2026-01-01 12:00:00 UTC +100.00 100.00",
    ]


def test_grants_say_what_expires_when_with_no_daemon(page, ledger):
    set_clock(ledger, day(0))
    ledger.set_budget("acct", prepaid=True)
    ledger.grant("acct", 7, reference="pack")
    ledger.grant("acct", 50, reference="trial", expires=timedelta(days=14), category="trial")
    ledger.set_allowance("acct", 100, rollover=30)
    hold = ledger.reserve("acct", 10, ttl=None)
    set_clock(ledger, day(20))
    search(page, "acct")
    assert [row.replace(" 12:00:00 UTC", "") for row in rows(page, "Grants")] == [
        "trial trial 2026-01-01 50.00 0.00 40.00 0.00 10.00 kept for open holds 2026-01-15",
        "Allowance 2026-01-01 100.00 0.00 0.00 0.00 100.00 in 11d, or carried over 2026-02-01",
        "pack 2026-01-01 7.00 0.00 0.00 0.00 7.00 never",
        "All grants 157.00 0.00 40.00 0.00 117.00",
    ]
    assert "100.00 a month, of which up to 30.00 carries over. The next is at 2026-02-01" in region(page, "Balance")
    assert "Next expiry 70.00 at 2026-02-01" in region(page, "Balance")
    assert rows(page, "Latest entries")[0] == "Expired trial trial 2026-01-15 12:00:00 UTC -40.00 117.00"
    ledger.settle(hold.id, 120)
    page.reload()
    assert "It owes 3.00" in region(page, "Grants")


def test_open_holds_say_what_will_close_each_and_promise_nothing_without_a_daemon(page, ledger, url):
    set_clock(ledger, day(0))
    ledger.set_budget("acme", cap=100)
    sql(url, "SELECT holdkeeper.cover_prefix('job:', 'app:decide')")
    ledger.reserve("acme", 1, ttl=None, reference="manual")
    ledger.reserve("acme", 2, ttl=600, reference="leased")
    ledger.reserve("acme", 3, ttl=600, reference="job:1")
    lapse(ledger, ledger.reserve("acme", 4, ttl=600, reference="dead").id)
    ledger.release(ledger.reserve("acme", 5, ttl=600).id)
    search(page, "acme")
    assert rows(page, "Open holds")[0].endswith("only its worker or an operator, until a daemon works")

    sql(
        url,
        """INSERT INTO holdkeeper.daemon (id, host, pid, tick_seconds, started_at, seen_at, consecutive_failures)
           VALUES (gen_random_uuid(), 'host', 1, 5, holdkeeper.clock(), holdkeeper.clock(), 0)""",
    )
    page.reload()
    assert rows(page, "Open holds") == [
        "dead Open, lapsed 4.00 0.00 0s the next tick; it lapsed 0s ago",
        "job:1 3.00 0.00 0s the policy for 'job:'",
        "leased 2.00 0.00 0s the sweeper, unless renewed in 10m",
        "manual 1.00 0.00 0s nothing but its worker or an operator",
    ]


def test_a_deleted_budgets_hold_leads_to_its_history(page, ledger):
    ledger.set_budget("acme", cap=10)
    ledger.progress(ledger.reserve("acme", 3, ttl=None, reference="job").id, 1)
    ledger.delete_budget("acme")
    page.reload()
    assert "There are no budgets" in region(page, "Budgets")
    search(page, "job")
    follow(page, "acme")
    assert "was deleted" in region(page, "No such budget")
    assert rows(page, "Open holds")[0].startswith("job 2.00 1.00")
    follow(page, "Spend")
    assert "Spent 1.00" in region(page, "Spend by day")
