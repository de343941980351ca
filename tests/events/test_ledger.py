"""From a ledger call to a verified delivery, and the manual's page."""

import json
import os
import re
import subprocess

import pytest
from support import Daemon, environment, holdkeeper_json
from support.commands import BIN
from support.pages import ROOT, code_blocks
from support.roles import Site

from holdkeeper import Ledger, OverBudget

PAGE = "docs/events.md"


def test_each_kind_of_event_is_delivered_under_granted_roles(postgres, receiver):
    with Site(postgres).grant() as site, Daemon(site.daemon, env=receiver.env) as daemon, Ledger(site.app) as ledger:
        ledger.set_budget("capped", cap=5, period="lifetime", warn_at=[80], label="R&D")
        ledger.set_budget("prepaid", prepaid=True, warn_below=10)
        ledger.grant("prepaid", 12, reference="pack")
        ledger.set_budget("blocked", cap=None, mode="blocked", warn_at=[80])
        ledger.set_budget("observing", cap=1, period="month", mode="observe")
        for tenant in ("capped", "prepaid"):
            ledger.settle(ledger.reserve(tenant, 5, ttl=60).id, "4.1")
        ledger.reserve("observing", 2, ttl=None)
        for tenant in ("capped", "prepaid", "blocked") * 2:
            with pytest.raises(OverBudget):
                ledger.reserve(tenant, 20, ttl=60)
        receiver.wait_for(6)
        daemon.stop()
        listed = holdkeeper_json(site.app, "events", "--delivery", "delivered")
    assert sorted(receiver.verified(request)["text"] for request in receiver.requests) == [
        "Budget blocked is blocked, and refused a request for 20.",
        "Budget capped (R&amp;D) has reached 80% of its lifetime cap of 5, with 4.1 spent.",
        "Budget capped (R&amp;D) refused a request for 20, with 0.9 available of its lifetime cap of 5.",
        "Budget observing is only observing, but would have refused a request for 2, "
        "with 1 available of its monthly cap of 1.",
        "Budget prepaid has 7.9 of credit left, which is below 10.",
        "Budget prepaid refused a request for 20, with 7.9 available of its prepaid credit of 12.",
    ]
    assert {event["id"] for event in listed} == set(receiver.ids())
    assert {entry["level"] for entry in daemon.events()} == {"info"}


def test_the_pages_examples_run_and_its_message_is_the_real_one(url, advance, receiver, monkeypatch, capsys):
    blocks = code_blocks(PAGE)
    [shown] = [json.loads(code) for language, code in blocks if language == "json"]
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.setenv("HOLDKEEPER_WEBHOOK_SECRET", receiver.secret)
    program = {}
    exec("\n".join(code for language, code in blocks if language == "python"), program)
    with Daemon(url, env=receiver.env) as daemon:
        daemon.wait_for("events_delivered")
    [request] = receiver.requests
    assert request.message == shown
    for _ in range(2):
        program["receive"](request.body, request.headers)
    assert capsys.readouterr().out == shown["text"] + "\n"

    env = environment(url, receiver.env | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})
    subprocess.run(["bash", "-ec", "".join(code for kind, code in blocks if kind == "sh")], env=env, check=True)
    section = (ROOT / "docs/views.md").read_text().split("## events")[1].split("##")[0]
    columns = re.findall(r"(?m)^\| (`.*?`) \|", section)
    assert {"text", *re.findall(r"\w+", " ".join(columns))} == holdkeeper_json(url, "events")[0].keys()
