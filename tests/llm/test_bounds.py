"""The most that a request can use."""

import pytest

from holdkeeper import InvalidInput
from holdkeeper.llm.bounds import Unbounded, bounds_of

WINDOW = 1_000_000
BASE64 = "A" * 400_000


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_every_byte_of_text_and_tools_may_be_a_token():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "image", "description": "x" * 3000}}}
    bounds = bounds_of("chat", saying({"type": "text", "text": "語" * 500 + "\ud800"}) | {"tools": [tool]})
    assert 1000 < bounds.input_tokens(None) - 4500 < 1200


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, 999),
        ({"n": 3}, 2997),
        ({"max_tokens": 9, "max_completion_tokens": 5, "n": 2}, 18),
        ({"max_output_tokens": 1}, 999),
        ({"max_tokens": 0}, 999),
        ({"max_tokens": 9, "prediction": "abc"}, 14),
    ],
)
def test_output_is_the_stated_limit_or_the_models_for_each_choice(fields, tokens):
    assert bounds_of("chat", fields).output_tokens(999) == tokens


@pytest.mark.parametrize(
    "image",
    [
        {"type": "image_url", "image_url": {"url": BASE64}},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "image", "source": {"type": "file", "file_id": "file-1"}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64", "data": BASE64}}]},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": BASE64}},
    ],
)
def test_an_image_counts_by_its_own_limit_and_not_by_its_bytes(image):
    bounds = bounds_of("chat", saying(image, image))
    assert 101_000 < bounds.input_tokens(WINDOW) == bounds.input_tokens(None) < 101_200
    assert 9000 < bounds.input_tokens(8000) < 9200


@pytest.mark.parametrize(
    "fields",
    [
        saying({"type": "file", "file": {"file_id": "file-1"}}),
        saying({"type": "input_file", "file_url": "report.pdf"}),
        saying({"type": "document", "source": {"type": "base64", "data": BASE64}}),
        saying({"type": "input_audio", "input_audio": {"data": BASE64}}),
        {"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"prompt": {"id": "pmpt_1"}, "tools": []},
    ],
)
def test_input_of_unseen_size_may_fill_the_context_window(fields):
    bounds = bounds_of("responses", fields)
    assert bounds.input_tokens(WINDOW) == WINDOW
    with pytest.raises(Unbounded, match="context window"):
        bounds.input_tokens(None)


def test_tools_that_the_caller_runs_and_documents_of_text_need_no_window():
    types = ("bash_20250124", "computer_use_preview", "text_editor_20250728", "shell")
    tools = [{"name": "own"}, {"type": "tool_search", "execution": "client"}, *({"type": type} for type in types)]
    request = saying({"type": "document", "source": {"type": "text", "data": "Hi"}}) | {"tools": tools}
    assert 51_000 < bounds_of("messages", request).input_tokens(None) < 52_000


def test_each_use_of_a_servers_tool_and_compaction_add_rounds():
    tools = [{"type": "web_search_20260318", "max_uses": 2}, {"type": "web_fetch_20260318", "max_uses": 1}]
    compacting = {"context_management": {"edits": [{"type": "compact_20260112"}]}}
    bounds = bounds_of("messages", {"tools": tools, "max_tokens": 10} | compacting)
    assert (bounds.input_tokens(WINDOW), bounds.output_tokens(None), bounds.web_searches) == (8 * WINDOW, 80, 2)

    tools = [{"type": "web_search_preview_2025_03_11"}, {"type": "file_search"}, {"type": "mcp"}]
    bounds = bounds_of("responses", {"tools": tools, "max_tool_calls": 2})
    assert (bounds.rounds, bounds.web_searches, bounds.file_searches) == (3, 2, 2)


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "max_uses"),
        ("messages", {"tools": [{"type": "code_execution_20260521", "max_uses": 1}]}, "code_execution"),
        (
            "messages",
            saying({"type": "tool_addition", "tool": {"definition": {"type": "advisor_20260301"}}}),
            "advisor",
        ),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("messages", {"fallbacks": "default"}, "fallbacks"),
        ("responses", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "shell"),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}, "max_tool_calls"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "State `tools`"),
        ("chat", {"tools": [{"type": "unheard_of"}]}, "unheard_of"),
    ],
)
def test_what_has_no_limit_is_refused_by_name(kind, fields, named):
    with pytest.raises(Unbounded, match=named):
        bounds_of(kind, fields)


@pytest.mark.parametrize("value", [-1, 1.5, "9", True, 10**30, float("nan"), []])
def test_a_limit_that_is_no_whole_number_is_bad_input(value):
    with pytest.raises(InvalidInput, match="`n` must be a whole number"):
        bounds_of("chat", {"n": value})


def test_embedded_tokens_count_as_they_are():
    bounds = bounds_of("embeddings", {"input": [[1, 2, 3], [50_000]]})
    assert (bounds.typical_tokens, bounds.output_tokens(None)) == (4, 0)
    assert bounds.input_tokens(None) >= 4
