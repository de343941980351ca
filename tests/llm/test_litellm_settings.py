import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

from holdkeeper import HoldkeeperError, InvalidInput
from holdkeeper.llm import litellm
from holdkeeper.llm.litellm.settings import BUDGETS, DEADLINE, Settings


@pytest.fixture(autouse=True)
def database(monkeypatch):
    monkeypatch.setenv("HOLDKEEPER_DATABASE_URL", "postgresql:///ledger")


def test_litellms_own_database_is_never_used(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql:///litellm")
    monkeypatch.setenv("HOLDKEEPER_DATABASE_URL", " ")
    with pytest.raises(InvalidInput, match="Set HOLDKEEPER_DATABASE_URL"):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        (BUDGETS, "user:{user}", "braces must enclose"),
        (BUDGETS, "user:{user_id", "braces must enclose"),
        (BUDGETS, "user:{user_id.__class__}", "braces must enclose"),
        (BUDGETS, "user:{user_id},", "empty name"),
        (BUDGETS, "team:{team_id}, {end_user}", "give it a prefix"),
        (BUDGETS, "{model}", "give it a prefix"),
        (DEADLINE, "soon", "not a duration"),
        (DEADLINE, "0", "more than 0"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, cure):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInput, match=f"{name} .*{cure}"):
        Settings.from_environment()


@pytest.mark.parametrize("missing", ["async_pre_call_deployment_hook", "litellm.constants"])
def test_a_litellm_that_lacks_a_callback_or_a_module_stops_the_proxy(missing):
    modules = ["", ".constants", ".types.utils", ".proxy", ".litellm_core_utils.litellm_logging"]
    stand_ins = {f"litellm{name}": MagicMock() for name in [*modules, ".litellm_core_utils.logging_worker"]}
    stand_ins["litellm.integrations.custom_logger"] = SimpleNamespace(CustomLogger=type("CustomLogger", (), {}))
    with patch.dict(sys.modules, stand_ins | {missing: None}), pytest.raises(HoldkeeperError, match=missing):
        _ = litellm.hook


def test_a_name_needs_all_its_values_and_comes_once(monkeypatch):
    monkeypatch.setenv(BUDGETS, "{team_id}:{model}, id:{user_id}, id:{key}, company, {user_id}:{model}")
    values = {"user_id": "{model},", "key": "{model},", "team_id": "", "model": "m"}
    assert Settings.from_environment().budgets(values) == ["id:{model},", "company", "{model},:m"]
