"""Budgets for LLM calls: `metered_client` for the providers' SDKs, and `litellm.hook` for LiteLLM's proxy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from holdkeeper.llm.client import metered_client

__all__ = ["metered_client"]


def __getattr__(name: str) -> object:
    """Import the client only when it is asked for, since the hook runs without its dependencies."""
    if name != "metered_client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from holdkeeper.llm.client import metered_client
    except ModuleNotFoundError as error:
        raise ImportError(
            f"metered_client needs {error.name}; install the extra `llm`, such as by `pip install '.[llm]'` in a clone."
        ) from error
    return metered_client
