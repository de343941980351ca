"""The requests that the gateway takes: text alone, so that their cost has a bound."""

from typing import Any, Literal

from pydantic import BaseModel, Field

DEFAULT_OUTPUT_TOKENS = 4096


class TextPart(BaseModel, extra="allow"):
    type: Literal["text"]
    text: str


class Message(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    audio: None = None


class StreamOptions(BaseModel):
    include_usage: bool = False


class Chat(BaseModel, extra="forbid", strict=True):
    """Any other field is refused, since it may cost extra: web search, audio, a prediction, a faster tier."""

    model: str = Field(max_length=200)
    messages: list[Message] = Field(min_length=1)
    n: int | None = Field(None, ge=1, le=128)
    max_completion_tokens: int | None = Field(None, ge=1, le=1_000_000)
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # These go through as they are, for the provider to check.
    frequency_penalty: Any = None
    parallel_tool_calls: Any = None
    presence_penalty: Any = None
    reasoning_effort: Any = None
    response_format: Any = None
    seed: Any = None
    stop: Any = None
    temperature: Any = None
    tool_choice: Any = None
    tools: Any = None
    top_p: Any = None
    user: Any = None

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def output_limit(self) -> int:
        """Tokens for each choice, reasoning included."""
        return self.max_completion_tokens or self.max_tokens or DEFAULT_OUTPUT_TOKENS

    @property
    def wants_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    def for_provider(self) -> dict[str, Any]:
        """The request, held to the limit and the tier that were priced."""
        request = self.model_dump(exclude_unset=True, exclude={"max_tokens", "stream", "stream_options"})
        return request | {"max_completion_tokens": self.output_limit, "service_tier": "default"}
