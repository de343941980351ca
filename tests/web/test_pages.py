"""The pages, as someone sees them in Chromium."""

from datetime import UTC, datetime

import pytest
from support import Daemon, sql, wait_until

from holdkeeper.testing import lapse, set_clock
from holdkeeper.values import printable


def rows(page, table):
    found = page.get_by_role("table", name=table).locator("tbody tr").all_inner_texts()
    return [" ".join(text.split()) for text in found]


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def submit(page, label, text):
    page.get_by_label(label).fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def search(page, text):
    submit(page, "A hold's id or reference", text)


def test_the_front_page_has_health_and_the_fullest_budgets_first_with_exact_amounts(page, ledger, url):
    for tenant, cap, spent in [
        ("a-unlimited", None, "999999999999999.999999999999"),
        ("b-credit", 10, -2),
        ("c-half", 200, 50),
        ("d-nearly", 1, "0.999999999999"),
        ("e-nothing", 0, 0),
        ("f-over", 5, 6),
        ("g-over-nothing", 0, 1),
    ]:
        ledger.set_budget(tenant, cap=cap)
        ledger.adjust(tenant, spent, reference="so-far")
    ledger.reserve("c-half", 50, ttl=None)
    page.reload()
    assert rows(page, "Budgets") == [
        "g-over-nothing monthly Over 1.00 0.00 -1.00 0.00",
        "f-over monthly Over 6.00 0.00 -1.00 5.00",
        "e-nothing monthly Full 0.00 0.00 0.00 0.00",
        "d-nearly monthly 99% 0.999999999999 0.00 0.000000000001 1.00",
        "c-half monthly 50% 50.00 50.00 100.00 200.00",
        "b-credit monthly 0% -2.00 0.00 12.00 10.00",
        "a-unlimited monthly No cap 999,999,999,999,999.999999999999 0.00 unlimited unlimited",
    ]
    bar = page.get_by_role("row", name="c-half").locator("svg")
    whole, spent, used = (part.bounding_box()["width"] for part in (bar, bar.locator(".spent"), bar.locator(".held")))
    assert (spent / whole, used / whole) == pytest.approx((0.25, 0.5), abs=0.01)

    assert "No daemon is running" in page.get_by_role("region", name="Unhealthy").inner_text()
    with Daemon(url):
        wait_until(lambda: page.reload() and page.get_by_role("heading", name="Healthy", exact=True).count())


def test_a_budgets_page_charts_its_own_days_and_says_what_will_close_each_hold(page, ledger, url):
    ledger.set_budget("team", cap=50)
    ledger.set_budget("acme", cap=100, timezone="Asia/Tokyo", also=["team"])
    for month, day, amount in [(3, 1, 1), (5, 10, 30), (5, 12, -10)]:
        set_clock(ledger, datetime(2026, month, day, 16, tzinfo=UTC))  # the next day in Tokyo
        ledger.adjust("acme", amount, reference=f"day-{day}")
    sql(url, "SELECT holdkeeper.cover_prefix('job:', 'app:decide')")
    ledger.reserve("acme", 1, ttl=None, reference="manual")
    ledger.reserve("acme", 2, ttl=600, reference="leased")
    ledger.reserve("acme", 3, ttl=600, reference="job:1")
    lapse(ledger, ledger.reserve("acme", 4, ttl=600, reference="dead").id)
    ledger.release(ledger.reserve("acme", 5, ttl=600).id)
    page.reload()
    follow(page, "acme")

    assert "team has the least available" in page.get_by_role("region", name="Also counts against").inner_text()
    assert rows(page, "Open holds") == [
        "dead 4.00 0.00 0s the next tick; it lapsed 0s ago Open, lapsed",
        "job:1 3.00 0.00 0s the policy for 'job:'",
        "leased 2.00 0.00 0s the sweeper, unless renewed in 10m",
        "manual 1.00 0.00 0s nothing but its worker or an operator",
    ]
    bars = page.get_by_role("img", name="Spend by day from 2026-04-14 to 2026-05-13").locator("rect")
    assert bars.all_text_contents() == ["2026-05-11: 30.00", "2026-05-13: -10.00"]
    up, down = (bar.bounding_box() for bar in bars.all())
    assert (up["y"] + up["height"], up["height"]) == pytest.approx((down["y"], 3 * down["height"]), abs=1)

    follow(page, "90 days")
    page.get_by_text("Each day's figure").press("Enter")
    assert page.locator("details dd").all_inner_texts() == ["-10.00", "30.00", "1.00"]


def test_a_follower_shows_each_cap_its_label_and_first_who_refuses_it(page, ledger, ui):
    ledger.set_budget("company", cap=None)
    ledger.set_default("user:", caps={"day": 5, "month": 50}, also=["company"], mode="observe")
    ledger.set_budget("user:17", label="<i>On-call</i>\u202e")
    ledger.adjust("user:17", 6)
    submit(page, "Part of a budget's name or label", "on-CALL")
    assert rows(page, "Budgets") == [r"user:17 <i>On-call</i>\u202e daily observing Over 6.00 0.00 -1.00 5.00"]

    follow(page, "user:17")
    assert "Available\n-1.00" in page.get_by_role("region", name="Balance daily").inner_text()
    monthly = page.get_by_role("region", name="Balance monthly").inner_text()
    assert all(part in monthly for part in ("Available\n44.00", "only observes", "follows the default “user:”"))
    assert not page.get_by_role("status").count()

    ledger.set_budget("company", mode="blocked")
    page.reload()
    assert page.get_by_role("status").inner_text() == "Reserves are refused, since company is blocked."
    assert rows(page, "Also counts against") == ["company monthly Blocked 6.00 0.00 0.00 unlimited"]
    assert "Its first use will make this budget" in ui.get("budget?tenant=user:18")
    assert [budget.tenant for budget in ledger.budgets("user:")] == ["user:17"]


def test_a_deleted_budgets_hold_leads_to_its_history(page, ledger):
    ledger.set_budget("acme", cap=10)
    ledger.progress(ledger.reserve("acme", 3, ttl=None, reference="job").id, 1)
    ledger.delete_budget("acme")
    page.reload()
    assert "There are no budgets" in page.locator("main").inner_text()
    search(page, "job")
    follow(page, "acme")
    assert "was deleted" in page.get_by_role("region", name="No such budget").inner_text()
    assert rows(page, "Open holds")[0].startswith("job 2.00 1.00")
    assert page.get_by_role("img", name="Spend by day").locator("rect").count() == 1


def test_a_timeline_reads_the_same_before_and_after_it_is_sealed(page, ledger):
    ledger.set_budget("acme", cap=10)
    hold = ledger.reserve("acme", 3, ttl=600, reference="request-7")
    ledger.progress(hold.id, "0.5")
    ledger.resize(hold.id, 4)
    ledger.settle(hold.id, "2.125")
    ledger.refund(hold.id, 1, reference="ticket-1")
    changes = [
        "Reserved held +3.00",
        "Progress reported cost +0.50 held -0.50",
        "Resized held +1.00",
        "Settled cost +1.625 held -3.50",
        "Refunded cost -1.00",
    ]
    headlines, details = page.locator("li p:first-child"), page.locator("li p:last-child")

    search(page, " request-7 ")
    assert headlines.all_inner_texts() == [f"{change} not sealed yet" for change in changes]
    assert "Cost after refunds\n1.125" in page.get_by_role("region", name="Summary Settled").inner_text()
    unsealed = details.all_inner_texts()
    assert all("by application" in text for text in unsealed)

    ledger.run_tick()
    search(page, str(hold.id).upper())
    assert headlines.all_inner_texts() == changes
    assert details.all_inner_texts() == [f"{text} · record {seq}" for seq, text in enumerate(unsealed, 2)]


def test_any_name_is_text_and_its_links_lead_to_it(page, ledger, ui):
    names = ["..", " a/../b?c&page=x#e%2F+ \u202e予算\nשקל ", "</title>\"'><img src=x>{{7*7}}"]
    for name in names:
        ledger.set_budget(name, cap=5)
        ledger.reserve(name, 1, ttl=None, reference=name, metadata={name: name})
    for name in names:
        page.goto(ui.address)
        for kind in ("Budget", "Hold"):
            follow(page, printable(name))
            assert page.locator("h1").text_content() == f"{kind} {printable(name)}"
            assert not page.locator("img").count() and "\u202e" not in page.content()
    for label in ("A hold's id or reference", "Part of a budget's name"):
        page.goto(ui.address)
        submit(page, label, names[-1])
        assert names[-1] in page.locator("main").inner_text() and not page.locator("img").count()


def test_paging_shows_every_row_of_every_long_list_once(page, ledger, url):
    ledger.set_budget("team", cap=None)
    tenants = [f"key-{number:03}" for number in range(101)]
    for tenant in tenants:
        ledger.set_budget(tenant, cap=100, also=["team"])
        hold = ledger.reserve(tenant, 1, ttl=None, reference="shared")
    for total in range(1, 101):
        ledger.progress(hold.id, total)

    def every(selector):
        texts = page.locator(selector).all_inner_texts()
        assert len(texts) == 50
        while page.get_by_role("link", name="Next").count():
            follow(page, "Next")
            texts += page.locator(selector).all_inner_texts()
        return texts

    submit(page, "Part of a budget's name", "KEY-")
    assert every("tbody bdi") == [tenants[-1], *tenants[:-1]]
    follow(page, "First")
    follow(page, tenants[-1])
    follow(page, "team")
    assert sorted(every("tbody small bdi")) == tenants
    search(page, "shared")
    assert every("tbody bdi") == tenants[::-1]
    search(page, str(hold.id))
    assert every("li b") == ["Reserved"] + ["Progress reported"] * 100


def test_it_fits_a_phone_follows_the_colour_scheme_and_works_by_keyboard(page, ledger):
    name = "w" * 255
    ledger.set_budget(name, cap="123456789012.123456789012")
    ledger.adjust(name, "1234567.123456789012", reference="so-far")
    ledger.reserve(name, "0.123456789012", ttl=None, reference=name)
    page.reload()
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab"):  # skip the header, and pass the filter
        page.keyboard.press(key)
    assert page.locator(":focus").inner_text() == name

    for _ in ("overview", "budget", "hold"):
        for width in (820, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, page.title()
        assert page.locator("section").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
        follow(page, name)

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
