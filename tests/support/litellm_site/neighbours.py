"""Other callbacks, as an operator may have beside the hook."""

import asyncio

from litellm.integrations.custom_logger import CustomLogger
from litellm.integrations.websearch_interception.handler import WebSearchInterceptionLogger


class Search(WebSearchInterceptionLogger):
    """LiteLLM answers the model's call of `litellm_web_search` itself, and then calls the model again."""

    async def _execute_search(self, *args, **options):
        return "Nothing was found.", None


class SlowLogger(CustomLogger):
    async def async_logging_hook(self, kwargs, result, call_type):
        if kwargs.get("cache_hit"):
            await asyncio.sleep(0.5)
            print("A cache hit is logged", flush=True)
        return kwargs, result


search, slow_logger = Search(enabled_providers=["openai", "anthropic"]), SlowLogger()
