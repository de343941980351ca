"""Budgets for LiteLLM's proxy. Its configuration needs one line: `callbacks: holdkeeper.llm.litellm.hook`."""

from functools import cache

from holdkeeper.errors import HoldkeeperError

TESTED_VERSION = "1.108"


@cache
def __getattr__(name: str) -> object:
    """Make `hook` when the proxy asks for it, since that reads the settings and needs LiteLLM."""
    if name != "hook":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from holdkeeper.llm.litellm.server import install

        return install()
    except (ImportError, AttributeError) as error:
        raise HoldkeeperError(
            f"The hook cannot meter this LiteLLM: {error}. It is tested with litellm[proxy] {TESTED_VERSION}."
        ) from error
