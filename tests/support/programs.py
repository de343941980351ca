import os
import shutil

import pytest

DEBIAN_PACKAGES = {"node": "nodejs", "promtool": "prometheus", "systemd-analyze": "systemd", "psql": "postgresql"}


def require_program(name):
    """Return a program's path. Without it, skip the test; in CI, fail."""
    # An ordinary user's PATH leaves out sbin, where Debian puts pgbouncer.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{name} is missing: apt-get install {DEBIAN_PACKAGES.get(name, name)}")
    return path
