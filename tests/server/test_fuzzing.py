"""Schemathesis makes valid and invalid requests from the OpenAPI document, and holds the replies against it.

For a longer run: FUZZ_SEED=2 FUZZ_EXAMPLES=300 make test ARGS="tests/server/test_fuzzing.py --timeout 0"
"""

import json
import os
import subprocess
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from support import environment, holdkeeper
from support.commands import BIN
from support.servers import Server, make_key

from holdkeeper import Ledger, OverBudget
from holdkeeper.server.app import ROUTES

SEED, EXAMPLES = os.environ.get("FUZZ_SEED", "1"), os.environ.get("FUZZ_EXAMPLES", "10")
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)
CAPPED, PREPAID, FULL, SPARE = "in:capped", "in:prepaid", "in:full", ["in:spare", "in:user:1", "in:東/京"]


def real_values(url):
    """Something for every list and report to show. Requests on settings keep to spare names, and leave the rest."""
    with Ledger(url, timeout=60) as ledger:
        ledger.set_budget("outside", cap=None)
        ledger.set_budget(CAPPED, caps={"day": 10**9, "month": 10**10}, also=["outside"], label="Capped")
        ledger.set_budget(FULL, cap=1, warn_at=[50])
        ledger.set_default("in:user:", cap=5, also=["outside"], delete_after="7d")
        ledger.set_budget(PREPAID, prepaid=True, warn_below=5)
        ledger.set_allowance(PREPAID, 10**9, every="month", rollover=5, category="plan")
        ledger.grant(PREPAID, 10, reference="trial", expires=timedelta(days=14), category="trial")
        ledger.adjust(FULL, 1, reference="used", note="All of it", metadata={"model": "large"})
        with suppress(OverBudget):
            ledger.reserve(FULL, 1, ttl=None)
        holds = [
            ledger.reserve([CAPPED, PREPAID][n % 2], 5, ttl=None if n % 3 else 3600, reference=f"job:{n}").id
            for n in range(100)
        ]
        for id in holds[:20]:
            ledger.settle(id, 4)
    today, ids = datetime.now(UTC).date(), [str(id) for id in holds]
    amounts = ["0", "0.5", "2", "-1", "1e-12"]
    values = {
        "id": ids,
        "tenant": [CAPPED, CAPPED, PREPAID, PREPAID, FULL, "outside", *SPARE],
        "budget": [CAPPED, PREPAID],
        "prefix": ["in:", "in:user:"],
        "also": [[], ["outside"], [FULL]],
        **dict.fromkeys(["amount", "actual", "total"], amounts),
        "timezone": ["UTC", "Asia/Tokyo"],
        "first": [str(today - timedelta(days=1))],
        "last": [str(today + timedelta(days=1))],
        "by": ["tenant", "day", "budget", "metadata.model"],
        "type": ["budget.warning", "budget.refused"],
    }
    by_operation = {
        "set_budget": {"tenant": SPARE},
        "delete_budget": {"tenant": SPARE},
        "set_allowance": {"tenant": [PREPAID]},
        "end_grant": {"tenant": [PREPAID], "reference": ["trial"]},
        "refund": {"id": ids[:22]},
        "list_holds": {"reference": ["job:0", "job:99"]},
    }
    keys = [make_key(url)] * 5 + [make_key(url, "manage", "in:")] * 3 + [make_key(url, "spend"), make_key(url, "read")]
    return {"seed": SEED, "keys": keys, "values": values, "by_operation": by_operation}


def test_no_request_gets_a_500_or_a_reply_outside_the_document(url, tmp_path):
    with Server(url) as server:
        settings = {
            "FUZZ_REAL_VALUES": json.dumps(real_values(url)),
            "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
            "no_proxy": "*",
        }
        options = [f"--seed={SEED}", f"--max-examples={EXAMPLES}", f"--checks={','.join(CHECKS)}", "--mode=all"]
        options += ["--phases=coverage,fuzzing", "--generation-database=none", "--no-shrink", "--no-color"]
        options += ["--suppress-health-check=all", "--request-timeout=120", "--warnings=off"]
        command = [BIN / "schemathesis", "run", f"{server.origin}/openapi.json", *options]
        done = subprocess.run(command, env=environment(None, settings), cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        server.stop()

    statuses = defaultdict(set)
    for entry in server.events("requests"):
        statuses[entry["operation"]].add(entry["status"])
    assert [route.operation for route in ROUTES if 200 not in statuses[route.operation]] == []
    assert {403, 404, 405, 409, 422} <= set().union(*statuses.values())
    holdkeeper(url, "check")
