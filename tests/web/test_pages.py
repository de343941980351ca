"""The front page, the search, a hold's page and what all pages share, as someone sees them in Chromium."""

import pytest
from support import Daemon, wait_until
from support.books import expire, spend, utc
from support.browsing import follow, region, rows, search, verdict, words
from support.credit import day

from holdkeeper import OverBudget
from holdkeeper.testing import lapse, set_clock

LARGEST = "999999999999999.999999999999"


def refuse(ledger, tenant, amount, times=1):
    for _ in range(times):
        with pytest.raises(OverBudget):
            ledger.reserve(tenant, amount, ttl=None)


def test_the_front_page_has_health_and_the_fullest_budgets_first_with_exact_amounts(page, ledger, url):
    for tenant, cap, spent in [
        ("a-unlimited", None, LARGEST),
        ("b-credit", 10, -2),
        ("c-half", 200, 50),
        ("d-nearly", 1, "0.999999999999"),
        ("e-nothing", 0, 0),
        ("f-over", 5, 6),
    ]:
        ledger.set_budget(tenant, cap=cap)
        ledger.adjust(tenant, spent, reference="so-far")
    ledger.reserve("c-half", 50, ttl=None)
    page.reload()
    assert rows(page, "Budgets") == [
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

    assert "No daemon is running" in region(page, "Unhealthy")
    with Daemon(url):
        wait_until(lambda: page.reload() and page.get_by_role("heading", name="Healthy", exact=True).count())


def test_the_front_page_leads_with_the_budgets_that_are_being_refused_now(page, ledger):
    set_clock(ledger, utc("2026-05-10 14:50"))  # ten minutes before midnight in Tokyo
    for tenant in ("monthly", "daily", "raised", "freed", "watched", "gone"):
        ledger.set_budget(tenant, cap=10, period="day" if tenant == "daily" else "month", timezone="Asia/Tokyo")
        hold = ledger.reserve(tenant, 8, ttl=None, reference="job")
        refuse(ledger, tenant, 50)
        refuse(ledger, tenant, 3, times=2 if tenant == "monthly" else 1)
        if tenant != "freed":
            ledger.settle(hold.id, 8)

    def refused_at(time):
        set_clock(ledger, utc(f"2026-05-10 {time}"))
        page.reload()
        return [row.split()[0] for row in rows(page, "Being refused now")]

    assert refused_at("14:55") == ["monthly", "daily", "freed", "gone", "raised", "watched"]
    assert rows(page, "Being refused now")[0].startswith("monthly 3 refused monthly Last refused 3.00, 5m ago")
    assert [text.split()[0] for text in page.locator("h2").all_inner_texts()] == ["Unhealthy", "Being", "Budgets"]
    ledger.set_budget("raised", cap=11)
    ledger.release(ledger.find("freed", "job").id)
    ledger.set_budget("watched", mode="observe")
    ledger.reserve("watched", 3, ttl=None)
    ledger.delete_budget("gone")
    assert refused_at("14:59") == ["monthly", "daily"]
    assert refused_at("15:01") == ["monthly"]
    refuse(ledger, "monthly", 3)
    assert refused_at("15:30") == ["monthly"]
    assert refused_at("16:02") == []


def test_budgets_in_use_come_before_finished_ones_however_full_or_recent(page, ledger):
    set_clock(ledger, day(0))
    ledger.set_default("run:", cap=1, period="lifetime")
    ledger.set_budget("dormant", cap=0)
    ledger.reserve("run:long", "0.5", ttl=None)
    set_clock(ledger, day(20))
    ledger.set_budget("key", cap=100)
    set_clock(ledger, day(21))
    for number in range(50):
        ledger.adjust(f"run:{number:02}", 1)
    page.reload()
    assert [row.split()[0] for row in rows(page, "Budgets")][:3] == ["run:long", "key", "run:00"]
    follow(page, "Next")
    assert [row.split()[0] for row in rows(page, "Budgets")] == ["run:48", "run:49", "dormant"]

    ledger.delete_default("run:")
    follow(page, "holdkeeper")
    assert [row.split()[0] for row in rows(page, "Budgets")] == ["key", "dormant"]


def test_one_search_finds_budgets_holds_grants_refunds_and_adjustments(page, ledger):
    set_clock(ledger, day(0))
    ledger.set_budget("ÉCOLE-7", prepaid=True)
    ledger.set_budget("ÉCOLE-77", cap=5, label="Straße")
    ledger.grant("ÉCOLE-7", 100, reference="payment-81")
    ledger.refund(spend(ledger, 6, "ÉCOLE-7", reference="job ").id, reference="ticket-1", note="Sorry")
    spend(ledger, 1, "ÉCOLE-7", reference="job")
    ledger.adjust("ÉCOLE-77", 2, reference="ticket-1")
    ledger.set_budget("deleted", cap=1)
    ledger.delete_budget("deleted")

    for text in ("école", " école ", "\u3000e\u0301cole\u200b"):
        search(page, text)
        assert sorted(row.split()[0] for row in rows(page, "Budgets")) == ["ÉCOLE-7", "ÉCOLE-77"]
    search(page, "ÉCOLE-7")
    assert "The budget ÉCOLE-7 has exactly this name" in words(page.locator("main"))
    for text, title in [
        ("STRASSE", "Budget ÉCOLE-77 Straße"),
        ("deleted", "Budget deleted"),
        ("job ", "Hold job "),
        (" job", "Hold job"),
    ]:
        search(page, text)
        assert page.locator("h1").inner_text().replace("\n", " ").strip() == title.strip()
    assert verdict(page) == "It cost 1.00. It was settled at 1.00."

    search(page, "ticket-1 ")
    assert rows(page, "Grants, refunds") == [
        "Refund Sorry ÉCOLE-7 2026-01-01 12:00:00 UTC 6.00",
        "Adjustment ÉCOLE-77 2026-01-01 12:00:00 UTC 2.00",
    ]
    follow(page, "Refund")
    assert verdict(page) == "It cost nothing. It was settled at 6.00. Of that, all was refunded."
    search(page, "payment-81")
    follow(page, "Grant")
    assert "Grant payment-81 2026-01-01 12:00:00 UTC +100.00 100.00" in rows(page, "Statement")


def test_a_reference_that_tenants_share_shows_each_net_cost(page, ledger):
    for number, tenant in enumerate(("acme", "bolt")):
        set_clock(ledger, day(number))
        ledger.set_budget(tenant, cap=10)
        hold = spend(ledger, 6, tenant, reference="shared")
    ledger.refund(hold.id)
    search(page, "shared")
    assert [row.partition(" ")[2] for row in rows(page, "Holds")] == [
        "Settled, refunded bolt 2026-01-02 12:00:00 UTC 0.00 0.00",
        "Settled acme 2026-01-01 12:00:00 UTC 0.00 6.00",
    ]


def test_a_hold_that_expired_was_settled_late_and_refunded_tells_it_in_plain_words(page, ledger):
    set_clock(ledger, day(0))
    ledger.set_budget("acme", cap=10)
    hold = ledger.reserve("acme", 3, ttl=60, reference="job-1")
    expire(ledger, hold)
    ledger.settle(hold.id, 2)
    ledger.refund(hold.id, "0.5", reference="ticket-2", note="It was <slow>")
    ledger.refund(hold.id, "0.25", reference="ticket-1")
    search(page, "job-1")
    assert verdict(page) == (
        "It cost 1.25. It expired, since its worker stopped renewing it. It was settled late, at 2.00. "
        "Of that, 0.75 was refunded."
    )
    assert [words(step).partition(" 2026-01-01 12:00:00")[0] for step in page.locator("li").all()] == [
        "Reserved an estimate of 3.00 held +3.00",
        "Expired, since its lease ended at 2026-01-01 11:59:59 UTC held -3.00",
        "Settled late at 2.00 cost +2.00",
        "Refunded 0.50 cost -0.50 Reference ticket-2: “It was <slow>”",
        "Refunded 0.25 cost -0.25 Reference ticket-1",
    ]
    assert "Expired, settled late, partly refunded" in region(page, "Summary")
    assert "tick" not in words(page.locator("section").first).lower() and "tick_expired" not in page.content()


def test_a_timeline_reads_the_same_before_and_after_it_is_sealed(page, ledger):
    ledger.set_budget("acme", cap=10)
    hold = ledger.reserve("acme", 3, ttl=600, reference="request-7")
    ledger.progress(hold.id, "0.5")
    ledger.resize(hold.id, 4)
    ledger.release(hold.id, "The user left")
    changes = [
        "Reserved an estimate of 3.00 held +3.00",
        "Progress: 0.50 so far cost +0.50 held -0.50",
        "Resized to an estimate of 4.00 held +1.00",
        "Released held -3.50",
    ]
    headlines, details = page.locator("li p:first-child"), page.locator("li p:last-child")

    search(page, " request-7 ")
    assert headlines.all_inner_texts() == changes
    assert verdict(page) == "It cost 0.50. It was released. Its worker reported 0.50."
    assert "Why released The user left" in region(page, "Summary")
    unsealed = details.all_inner_texts()
    assert all("by the application" in text and text.endswith("not sealed yet") for text in unsealed)

    ledger.run_tick()
    search(page, str(hold.id).upper())
    assert headlines.all_inner_texts() == changes
    sealed = [text.replace("not sealed yet", f"record {seq}") for seq, text in enumerate(unsealed, 2)]
    assert details.all_inner_texts() == sealed


def test_names_stay_as_typed_but_for_control_characters_and_overrides(page, ledger):
    as_typed = "営業\u3000一課 a\u00a0b می\u200cشود 👩\u200d💻 </title>\"'><img src=x>{{7*7}}"
    shown = {as_typed: as_typed, "..": "..", " a/../b?c&x=y#e%2F+ \u202e予\nש ": r" a/../b?c&x=y#e%2F+ \u202e予\nש "}
    for name in shown:
        ledger.set_budget(name, cap=5)
        ledger.progress(ledger.reserve(name, 1, ttl=None, reference=name, metadata={name: name}).id, 1)
    for text in shown.values():
        follow(page, "holdkeeper")
        follow(page, text)
        assert page.locator("h1 bdi").text_content() == text
        follow(page, "Spend")
        with page.expect_navigation():
            page.get_by_role("button", name="Show").click()
        assert page.locator("h1 bdi").text_content() == page.locator("tbody bdi").text_content() == text
        follow(page, "Statement")
        follow(page, text)
        assert page.locator("h1").text_content() == f"Hold {text}"
        assert not page.locator("img").count() and "\u202e" not in page.content()
    search(page, as_typed)
    assert page.get_by_role("searchbox").input_value() == as_typed
    assert len(rows(page, "Holds")) == len(rows(page, "Budgets")) == 1 and not page.locator("img").count()


def test_every_page_says_when_it_was_read_shows_bad_health_and_goes_out_of_date(page, ledger, ui, url):
    set_clock(ledger, day(0))
    ledger.set_budget("acme", cap=10)
    hold = ledger.reserve("acme", 3, ttl=60)
    lapse(ledger, hold.id)
    budget_pages = [f"{path}?tenant=acme" for path in ("budget", "spend", "statement")]
    for path in [*budget_pages, f"hold?id={hold.id}", "search?q=nothing", "budget?tenant=nobody", "?budgets=2"]:
        page.goto(ui.address + path)
        text = words(page.locator("body"))
        assert "Read at 2026-01-01 12:00:00 UTC" in text and "No daemon is running" in text, path
        assert "next tick" not in text and "out of date" not in text

    with Daemon(url):
        wait_until(lambda: page.reload() and page.get_by_role("heading", name="Healthy", exact=True).count())
    page.evaluate("document.getAnimations().forEach(animation => animation.finish())")
    assert page.get_by_text("This page is out of date").is_visible()


def test_paging_shows_every_row_of_every_long_list_once(page, ledger):
    ledger.set_budget("team", cap=None)
    tenants = [f"key-{number:02}" for number in range(51)]
    for tenant in tenants:
        ledger.set_budget(tenant, cap=100, also=["team"])
        hold = ledger.reserve(tenant, 1, ttl=None, reference="shared")
        ledger.adjust(tenant, 1, reference="fee")
        refuse(ledger, tenant, 100)
    for total in range(1, 51):
        ledger.progress(hold.id, total)

    def every(name, selector, link="Next"):
        section = page.get_by_role("region", name=name)
        texts, more = section.locator(selector).all_inner_texts(), section.get_by_role("link", name=link)
        assert more.count()
        while more.count():
            with page.expect_navigation():
                more.click()
            texts += section.locator(selector).all_inner_texts()
        return texts

    page.reload()
    assert every("Being refused", "tbody bdi") == tenants
    search(page, "KEY-")
    assert sorted(every("Budgets", "tbody bdi")) == tenants
    search(page, "team")
    assert sorted(every("Members", "tbody bdi")) == sorted(every("Open holds", "tbody small bdi")) == tenants
    follow(page, "Spend")
    assert every("Spend by member", "tbody bdi") == [tenants[-1], *tenants[:-1]]
    follow(page, "Statement")
    assert every("Statement", "tbody small bdi", "Older") == [tenants[-1]] * 50 + tenants[::-1]
    for text, name in [("shared", "Holds"), ("fee", "Grants, refunds")]:
        search(page, text)
        assert every(name, "tbody bdi") == tenants[::-1]
    search(page, str(hold.id))
    assert every("What happened", "li b") == ["Reserved"] + ["Progress:"] * 50


def test_the_longest_names_and_amounts_are_readable_on_any_screen_and_by_keyboard(page, ledger, ui):
    name, amount = "w" * 255, "123456789012345.123456789012"
    ledger.set_budget(name, prepaid=True)
    ledger.grant(name, LARGEST, reference=name, category=name, expires=86_400)
    ledger.adjust(name, amount, reference=name, metadata={name: name})
    hold = ledger.reserve(name, amount, ttl=None, reference=name)
    page.reload()
    for key in ("Tab", "Enter", "Tab"):  # skip the header
        page.keyboard.press(key)
    assert page.locator(":focus").inner_text() == name

    budget_pages = [f"{path}?tenant={name}" for path in ("budget", "spend", "statement")]
    for path in ["", *budget_pages, f"search?q={name}", f"hold?id={hold.id}"]:
        page.goto(ui.address + path)
        for width in (1280, 900, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (path[:9], width)
            assert page.locator("section").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
            widths = page.locator("tbody th").evaluate_all("all => all.map(one => one.clientWidth)")
            assert all(cell >= 150 for cell in widths), (path[:9], width)

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
