import json
import subprocess
from decimal import Decimal

import pytest
from support import Proxy, holdkeeper, require_program
from support.examples import QUIET_NPM, copy_example, example_environment, running
from support.pages import ROOT, code_blocks
from support.servers import Server

BLOCKS = code_blocks("examples/typescript/README.md")


def block(wanted):
    [code] = [code for language, code in BLOCKS if language == wanted]
    return code


def test_the_readme_runs_though_the_database_is_away_at_first(url, ledger, tmp_path):
    require_program("node")
    require_program("npm")
    folder, pipes = copy_example("typescript", tmp_path), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with Proxy(url) as proxy:
        proxy.refuse()
        with Server(proxy.url) as server:
            env = example_environment(url, QUIET_NPM | {"HOLDKEEPER_API": server.origin})
            env["no_proxy"] = env["NO_PROXY"] = "127.0.0.1"
            with running(["bash", "-ec", block("sh")], folder, env, **pipes) as shell:
                printed = ""
                for line in shell.stdout:
                    printed += line
                    if line.startswith("Repeating in 1 s, after: 503"):
                        proxy.heal()
                assert shell.wait() == 0, printed
            server.stop()

    assert "after: 503" in printed
    assert "".join(line for line in printed.splitlines(True) if not line.startswith("Repeating")).endswith(
        block("text")
    )
    [budget] = ledger.budgets()
    balance = ledger.balance(budget.tenant)
    assert (balance.spent, balance.held, balance.available) == (Decimal("12.5"), 0, Decimal("47.5"))
    renewals = [
        entry for entry in server.events("requests") if (entry["operation"], entry["status"]) == ("heartbeat", 200)
    ]
    assert sum(entry["count"] for entry in renewals) == 6
    holdkeeper(url, "check")


@pytest.mark.parametrize("folder", ["examples/typescript", "tests/docs/node"])
def test_a_lock_names_no_registry(folder):
    packages = json.loads((ROOT / folder / "package-lock.json").read_text())["packages"]
    assert all("integrity" in package and "resolved" not in package for name, package in packages.items() if name)
