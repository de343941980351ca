"""Budgets for LiteLLM's proxy. Its configuration needs one line: `callbacks: holdkeeper.llm.litellm.hook`."""

from functools import cache


@cache
def __getattr__(name: str) -> object:
    """Make `hook` when the proxy asks for it, since that reads the settings and needs LiteLLM."""
    if name != "hook":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from holdkeeper.llm.litellm.server import install

    return install()
