"""Finds PostgreSQL's programs, or installs them."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from holdkeeper.errors import HoldkeeperError
from holdkeeper.local.account import is_root, process_options

OLDEST_VERSION = 14
_CONDA_PACKAGE = f"postgresql >={OLDEST_VERSION}"
_USUAL_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


def find_binaries() -> Path:
    """The folder with `postgres` and `initdb`: the system's, or else conda-forge's in a cache."""
    return system_binaries() or conda_binaries(_cache())


def system_binaries() -> Path | None:
    return next(filter(_usable, _candidates()), None)


def conda_binaries(cache: Path) -> Path:
    prefix, complete = cache / "postgresql", cache / "postgresql.complete"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "postgresql.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                _install(prefix)
                complete.touch()
    except ImportError as error:
        raise _missing("the `postgres` extra, which would fetch it, is not installed") from error
    except Exception as error:  # py-rattler's errors have no common base.
        raise _missing(f"fetching it from conda-forge failed ({' '.join(str(error).split())})") from error
    if not _usable(prefix / "bin"):
        raise _missing(f"the copy in {prefix} does not run")
    return prefix / "bin"


def _install(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    async def fetch() -> None:
        records = await solve(["conda-forge"], [_CONDA_PACKAGE], virtual_packages=VirtualPackage.detect())
        await install(records, prefix, cache_dir=prefix.with_name("packages"), show_progress=sys.stderr.isatty())

    # The caller's thread may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, fetch()).result()


def _cache() -> Path:
    if is_root():  # The server's account cannot enter root's home.
        return Path("/var/cache/holdkeeper")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "holdkeeper"


def _candidates() -> Iterator[Path]:
    if program := shutil.which("postgres"):
        yield Path(program).resolve().parent
    if program := shutil.which("pg_config"):
        yield Path(_output(program, "--bindir"))
    for pattern in _USUAL_FOLDERS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _usable(folder: Path) -> bool:
    version = re.search(r"\(PostgreSQL\) (\d+)", _output(str(folder / "postgres"), "--version"))
    return version is not None and int(version[1]) >= OLDEST_VERSION and (folder / "initdb").exists()


def _output(*command: str) -> str:
    """What a program prints, or nothing if the server's account cannot run it."""
    try:
        return str(subprocess.run(command, capture_output=True, text=True, **process_options()).stdout).strip()
    except OSError:
        return ""


def _missing(reason: str) -> HoldkeeperError:
    line = "brew install postgresql@17" if sys.platform == "darwin" else "sudo apt-get install postgresql"
    return HoldkeeperError(f"PostgreSQL {OLDEST_VERSION} or later was not found and {reason}; run `{line}`.")
