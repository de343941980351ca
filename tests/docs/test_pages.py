"""The manual's examples run. `sh` blocks run whole; in `bash` blocks, which need more, each command must parse."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from decimal import Decimal

import psycopg
import pytest
from support import environment, holdkeeper, require_program, sql
from support.commands import BIN
from support.examples import QUIET_NPM
from support.pages import ROOT, code_blocks
from support.provider import Provider
from support.servers import Server

PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern))
MANUAL = ("audit", "blocks", "budgets", "cli", "credit", "daemon", "ledger", "limits", "limits-file", "sql-api")
RUN_HERE = [f"docs/{name}.md" for name in (*MANUAL, "reports", "testing", "views")]


def run_python(program, env, folder):
    (folder / "test_page.py").write_text(program)
    (folder / "conftest.py").write_text('pytest_plugins = ["holdkeeper.testing"]')
    command = ["-m", "pytest", "test_page.py"] if "def test_" in program else ["test_page.py"]
    subprocess.run([sys.executable, *command], env=env, cwd=folder, check=True)


@pytest.mark.parametrize("page", RUN_HERE)
def test_examples_run(page, url, tmp_path):
    env = environment(url, {"PATH": PATH})
    blocks = code_blocks(page)
    assert blocks
    python = [code for language, code in blocks if language == "python"]
    for language, code in blocks:
        if python and code is python[-1]:  # a page's Python blocks are one program
            run_python("\n".join(python), env, tmp_path)
        elif language == "toml":
            (tmp_path / "limits.toml").write_text(code)
        elif language == "sh":
            subprocess.run(["bash", "-ec", code], env=env, cwd=tmp_path, check=True)
        elif language == "sql":
            with psycopg.connect(url, autocommit=True, row_factory=psycopg.rows.dict_row) as connection:
                for statement in code.split(";\n")[:-1]:
                    cursor = connection.execute(statement)
                    assert cursor.rowcount == 1
                    row = cursor.fetchone() if cursor.description else {}
                    assert row.get("result", row).get("status", "ok") == "ok"
    holdkeeper(url, "check")


def test_the_readmes_examples_run(url, tmp_path):
    require_program("curl")
    blocks = code_blocks("README.md")
    python, shell = ("\n".join(code for language, code in blocks if language == one) for one in ("python", "sh"))
    with Provider() as provider, Server(url) as server:
        mock = {"OPENAI_BASE_URL": provider.openai_url, "OPENAI_API_KEY": "mock", "no_proxy": "*"}
        env = environment(url, {"PATH": PATH} | mock)
        run_python(python, env, tmp_path)
        subprocess.run(["bash", "-ec", shell.replace("http://127.0.0.1:8300", server.origin)], env=env, check=True)
    holds = sql(url, "SELECT state, metadata ->> 'model' FROM holdkeeper.holds WHERE tenant = 'acme' ORDER BY held_at")
    assert holds == [("reconciled", None), ("reconciled", "gpt-4o"), ("held", None)]


def test_the_sql_apis_example_runs_in_node(url, tmp_path):
    require_program("npm")
    [(_, program)] = code_blocks("docs/sql-api.md", "From Node.js")
    shutil.copytree(ROOT / "tests/docs/node", tmp_path, dirs_exist_ok=True)
    (tmp_path / "main.js").write_text(program)
    env = environment(url, QUIET_NPM)
    subprocess.run(["npm", "ci"], env=env, cwd=tmp_path, check=True)
    assert subprocess.check_output(["node", "main.js"], env=env, cwd=tmp_path, text=True) == "100\n"
    assert sql(url, "SELECT amount FROM holdkeeper.charges ORDER BY at") == [(Decimal("0.31"),), (Decimal("-0.31"),)]


def test_other_commands_parse():
    lines = [
        line
        for page in PAGES
        for language, code in code_blocks(page)
        if language == "bash"
        for line in re.findall(r"^(?:\S*/)?holdkeeper ([^|>&\n]*)", code.replace("\\\n", ""), re.MULTILINE)
    ]
    assert lines
    for line in set(lines):
        holdkeeper(None, *shlex.split(line, comments=True), "--help")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
