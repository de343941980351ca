import json
import os
import shlex
import shutil
import sys
import threading
import uuid
from itertools import groupby
from pathlib import Path

import psutil
import pytest
from support import Daemon, holdkeeper, sql, wait_until
from support.commands import BIN
from support.daemons import backends, status
from support.holds import seed
from support.sweeping import chain, tick

from holdkeeper import Ledger
from holdkeeper.audit.chain import seal
from holdkeeper.audit.relay import Relay, WriterFailed
from holdkeeper.db.connection import Database

SCRIPT = Path(__file__).with_name("writer.py")


class Writer:
    def __init__(self, root):
        self.root = root
        self.command = [sys.executable, "-IS", str(SCRIPT), "two words", "$HOME"]
        self.env = {"HOLDKEEPER_AUDIT_RELAY": shlex.join(self.command), "CYBEROS_AI_AUDIT_ROOT": str(root)}
        self.be("fine")
        for name in ("rows", "calls"):
            (root / name).touch()

    def be(self, mood):
        (self.root / "next").write_text(mood)
        (self.root / "next").replace(self.root / "mood")

    def read(self, name):
        return [json.loads(line) for line in (self.root / name).read_bytes().splitlines()]

    def paths(self):
        return [row["path"] for row in self.read("rows")]


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path)


def chain_paths(url):
    return [path for (path,) in sql(url, "SELECT path FROM holdkeeper.audit ORDER BY seq")]


def wait_for_relay(url):
    caught_up = """SELECT FROM holdkeeper.relay, holdkeeper.chain_head
                   WHERE position = seq AND seq > 0 AND NOT EXISTS (SELECT FROM holdkeeper.audit_pending)"""
    wait_until(lambda: sql(url, caught_up), timeout=60, what="the relay to catch up", interval=0.1)


def add_records(url, count):
    with Ledger(url) as ledger:
        for _ in range(count):
            ledger.set_budget(uuid.uuid4().hex, cap=1)


def without_repeats(items):
    return [item for item, _ in groupby(items)]


def test_a_gateways_own_writer_gets_every_record_by_default(gateway_url, writer):
    (writer.root / "cyberos").mkdir()
    shutil.copy(SCRIPT, writer.root / "cyberos")
    seed(gateway_url, 2)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    env = writer.env | {"HOLDKEEPER_AUDIT_RELAY": None, "PYTHONPATH": str(writer.root), "PATH": path}
    with Daemon(gateway_url, command=["cost_hold_expiry"], env=env):
        wait_for_relay(gateway_url)

    records = [json.loads(line) for line in holdkeeper(gateway_url, "audit", "export").stdout.splitlines()]
    assert len(records) == 7
    assert [call["arguments"] for call in writer.read("calls")] == [["put"]] * 7
    for record, payload in zip(records, writer.read("rows"), strict=True):
        expired_at = payload["meta"]["extra"].pop("expired_at", None)
        assert (expired_at is not None) == (record["extra"]["kind"] == "ai.hold_expired")
        assert list(payload) == ["body", "meta", "path"]
        assert list(payload["meta"]) == ["actor", "actor_version", "extra", "kind"]
        assert (payload["path"], payload["meta"]["extra"]) == (record["path"], record["extra"])
        assert payload["meta"]["kind"] == record["extra"]["kind"]
        assert record["chain"] in payload["body"]


def test_a_busy_writer_is_tried_again_and_a_killed_one_gets_its_record_again(url, writer):
    add_records(url, 3)
    writer.be("busy 3")
    with Daemon(url, env=writer.env) as daemon:
        wait_for_relay(url)
        assert writer.paths() == chain_paths(url)
        assert [call["arguments"] for call in writer.read("calls")] == [["two words", "$HOME"]] * 9
        assert not daemon.events("audit_relay_failed")

        writer.be("killed")
        add_records(url, 3)
        daemon.wait_for("audit_relay_failed")
        writer.be("fine")
        wait_for_relay(url)
        assert len(backends(url)) <= 2
    assert len(writer.paths()) > 6
    assert without_repeats(writer.paths()) == chain_paths(url)


def test_a_broken_writer_shows_in_metrics_and_status_until_it_is_mended(url, writer):
    add_records(url, 4)
    writer.be("broken")
    with Daemon(url, env=writer.env) as daemon:
        assert "the disk is full" in daemon.wait_for("audit_relay_failed")["error"]
        wait_until(lambda: daemon.metrics()["holdkeeper_relay_stalled_seconds"] > 5, interval=0.1)
        assert daemon.metrics()["holdkeeper_relay_lag_records"] == 4
        [problem] = status(url)["problems"]
        assert "relay is stuck after seq 0, 4 records behind" in problem
        assert "the disk is full" in problem

        writer.be("fine")
        wait_for_relay(url)
        wait_until(lambda: daemon.metrics()["holdkeeper_relay_lag_records"] == 0)
        assert status(url)["problems"] == []
    assert writer.paths() == chain_paths(url)


def test_a_hanging_writer_is_killed_and_delays_neither_ticks_nor_shutdown(url, writer):
    add_records(url, 1)
    writer.be("slow 600")
    with Daemon(url, env=writer.env) as daemon:
        daemon.wait_for("expiry_tick_complete")
        seed(url, 1)
        assert "took over 5 s" in daemon.wait_for("audit_relay_failed")["error"]
        assert daemon.wait_for("expiry_tick_complete", 2)["holds_succeeded"] == 1
        wait_until(lambda: len(writer.read("calls")) >= 2)
        daemon.stop()
    assert not any(psutil.pid_exists(call["pid"]) for call in writer.read("calls"))
    assert sql(url, "SELECT position FROM holdkeeper.relay") == [(0,)]


def test_one_of_three_daemons_relays_and_hands_over_when_it_stops_or_is_killed(url, writer):
    def relayer_after(calls):
        wait_until(lambda: len({call["daemon"] for call in writer.read("calls")}) == calls, timeout=60)
        return daemons[writer.read("calls")[-1]["daemon"]]

    writer.be("slow 0.1")
    with Daemon(url, env=writer.env) as a, Daemon(url, env=writer.env) as b, Daemon(url, env=writer.env) as c:
        daemons = {daemon.process.pid: daemon for daemon in (a, b, c)}
        for daemon in daemons.values():
            daemon.wait_for("expiry_tick_complete")
        add_records(url, 60)
        wait_until(lambda: len(writer.paths()) >= 8)
        relayer_after(1).stop()
        relayer_after(2).process.kill()
        writer.be("fine")
        wait_for_relay(url)
    assert len(without_repeats(call["daemon"] for call in writer.read("calls"))) == 3
    assert without_repeats(writer.paths()) == chain_paths(url)
    assert len(writer.paths()) <= 62


def test_off_ends_the_relay_even_if_the_last_relayer_was_killed_a_moment_ago(gateway_url, writer):
    seed(gateway_url, 1)
    sql(gateway_url, "SELECT holdkeeper.lease_relay(gen_random_uuid(), 600, 0, 'the disk is full')")
    with Daemon(gateway_url, env=writer.env | {"HOLDKEEPER_AUDIT_RELAY": "off"}) as daemon:
        daemon.wait_for("expiry_tick_complete")
        assert status(gateway_url)["audit"]["relay_lag_records"] == 4
        sql(gateway_url, "UPDATE holdkeeper.relay SET leased_until = now()")
        wait_until(lambda: not status(gateway_url)["audit"]["relay_in_use"])
    assert not daemon.events("audit_relay_failed")


@pytest.fixture
def relay(url, writer, monkeypatch):
    monkeypatch.setenv("CYBEROS_AI_AUDIT_ROOT", str(writer.root))
    add_records(url, 3)
    with Database(url) as database:
        seal(database)
        yield Relay(database, uuid.uuid4(), writer.command)


def test_the_relay_goes_back_with_a_database_that_was_restored(url, writer, relay):
    assert relay.relay_page(threading.Event()) == 3
    sql(url, "UPDATE holdkeeper.relay SET position = 1")
    assert relay.relay_page(threading.Event()) == 2
    assert writer.paths() == chain_paths(url) + chain_paths(url)[1:]


def test_a_relayer_that_was_replaced_while_its_writer_was_busy_writes_no_more(url, writer, relay):
    class TakeOver(threading.Event):
        def wait(self, timeout):
            sql(url, "UPDATE holdkeeper.relay SET relayer = gen_random_uuid()")

    writer.be("busy 2")
    assert relay.relay_page(TakeOver()) == 0
    assert writer.paths() == []


def test_a_refused_path_is_named_and_its_record_is_neither_skipped_nor_taken_for_busy(url, writer, relay):
    writer.be("strict")
    with pytest.raises(WriterFailed, match=r"exited with 3 at seq 1: .*path_rejected"):
        relay.relay_page(threading.Event())
    assert len(writer.read("calls")) == 1
    writer.be("fine")
    relay.relay_page(threading.Event())
    assert writer.paths() == chain_paths(url)


def relayed_expiries(url, writer, monkeypatch):
    """Tick and relay. Returns the writer's `ai.hold_expired` rows."""
    monkeypatch.setenv("CYBEROS_AI_AUDIT_ROOT", str(writer.root))
    tick(url)
    with Database(url) as database:
        Relay(database, uuid.uuid4(), writer.command).relay_page(threading.Event())
    return [row for row in writer.read("rows") if row["meta"]["kind"] == "ai.hold_expired"]


@pytest.mark.parametrize(
    ("tenant", "relayed"),
    [
        ("cafe\u0301 東京 🙂", "caf\u00e9 東京 🙂"),
        ("a\n\u0303\r\t\b\f\x1b\x7f\u2028", None),  # the tilde must not join the n of an escaped newline
        (r'\b \\f \u0041 "', None),
        ("x\n\n# <script>[a](b)\n```\n---", None),
    ],
)
def test_any_name_is_relayed_by_the_gateways_rule_and_stays_text_in_the_body(
    gateway_url, writer, monkeypatch, tenant, relayed
):
    seed(gateway_url, tenant=tenant)
    [row] = relayed_expiries(gateway_url, writer, monkeypatch)
    [record] = chain(gateway_url, "ai.hold_expired")
    assert (record["extra"]["tenant_id"], row["meta"]["extra"]["tenant_id"]) == (tenant, relayed or tenant)
    *prose, code = row["body"].splitlines()
    assert prose == ["# ai.hold_expired", "", "Record 2 of holdkeeper's chain:", ""]
    assert code.startswith("    {") and code.isprintable()
    assert json.loads(code) == record


def test_a_relayed_expiry_has_expired_at_in_the_gateways_spelling(gateway_url, writer, monkeypatch):
    spellings = {
        "2020-05-15 11:30:00+02": "2020-05-15T09:30:00+00:00",
        "2020-05-15 09:30:00.5Z": "2020-05-15T09:30:00.500+00:00",
        "2020-05-15 09:30:00.00012Z": "2020-05-15T09:30:00.000120+00:00",
        "-infinity": None,
    }
    for hold_id, stored in zip(seed(gateway_url, len(spellings)), spellings, strict=True):
        sql(gateway_url, "UPDATE cost_ledger_hold SET expires_at = %s WHERE id = %s", stored, hold_id)
    rows = relayed_expiries(gateway_url, writer, monkeypatch)
    assert [row["meta"]["extra"].get("expired_at") for row in rows] == list(spellings.values())
    assert not any("expired_at" in record["extra"] for record in chain(gateway_url))
