"""Databases as earlier releases left them. tests/upgrade/freeze.py makes the dumps."""

import json
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

from support.databases import sql
from support.roles import Site

FROZEN = Path(__file__).parents[1] / "upgrade"
RELEASES = sorted(dump.parent.name for dump in FROZEN.glob("*/ledger.dump"))


def frozen_site(server, release, kind="ledger"):
    """A `Site` that has that release's dump. Its `before` has what the release answered about it."""
    site = Site(server)
    site.kind = kind
    dump = (FROZEN / release / f"{kind}.dump").read_text()
    sql(site.owner, re.sub(r"\bfrozen_(app|daemon|other)\b", lambda role: site.names[role[1]], dump))
    site.before = SimpleNamespace(**json.loads((FROZEN / release / f"{kind}.json").read_text()))
    site.before.now = datetime.fromisoformat(site.before.now)
    return site
