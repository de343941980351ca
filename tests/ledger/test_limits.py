"""Bad input is refused by name before money moves, and the largest good input is taken."""

import decimal
from datetime import timedelta
from decimal import Decimal
from types import MappingProxyType
from uuid import uuid4

import pytest
from support import sql
from support.books import audit_kinds, figures

from holdkeeper import InvalidInput, UnknownHold, UnknownTenant

DAYS_30 = 30 * 86_400
BAD_AMOUNTS = ["NaN", "Infinity", "-Infinity", "-1", "-1e-20", "1e15", "999999999999999.9999999999995"]


@pytest.fixture
def url(module_url):
    return module_url


@pytest.fixture
def refused(ledger, url, tenant):
    """`refused(name, call, ...)` asserts that the error names it, and that nothing has changed."""

    def books():
        return figures(ledger, tenant), audit_kinds(url, tenant), sql(url, "SELECT count(*) FROM cost_ledger_hold")

    def check(name, call, *args, **kwargs):
        before = books()
        with pytest.raises(InvalidInput, match=name):
            call(*args, **kwargs)
        assert books() == before

    return check


def nested(levels):
    value = {}
    for _ in range(levels - 1):
        value = {"a": value}
    return value


@pytest.mark.parametrize("amount", BAD_AMOUNTS)
def test_a_bad_amount_is_refused_by_every_call_on_a_hold(caller, tenant, refused, amount):
    hold = caller.reserve(tenant, 1, ttl=60)
    refused("^amount", caller.reserve, tenant, amount, ttl=60)
    refused("^amount", caller.resize, hold.id, amount)
    refused("^total", caller.progress, hold.id, amount)
    refused("^actual", caller.settle, hold.id, amount)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("amount", {"amount": None}),
        ("tenant", {"tenant": ""}),
        ("tenant", {"tenant": "界" * 256}),
        ("tenant", {"tenant": None}),
        ("reference", {"reference": ""}),
        ("reference", {"reference": "界" * 256}),
        ("ttl", {"ttl": 0}),
        ("ttl", {"ttl": 0.999}),
        ("ttl", {"ttl": -5}),
        ("ttl", {"ttl": DAYS_30 + 1}),
        ("also", {"also": [""]}),
        ("also", {"also": [None]}),
        ("also", {"also": [["a"], ["b"]]}),
        ("8 budgets", {"also": list("abcdefghi")}),
        ("metadata", {"metadata": [1]}),
        ("metadata", {"metadata": "text"}),
        ("metadata.*32 levels", {"metadata": nested(33)}),
        ("metadata.*16 KiB", {"metadata": {"a": "x" * 16_376}}),
        ("metadata.*16 KiB", {"metadata": {"a": "界" * 6000}}),
        ("metadata.*digits", {"metadata": {"a": [-(10**4100)]}}),
    ],
)
def test_a_reserve_past_a_limit_is_refused(caller, tenant, refused, name, arguments):
    refused(name, caller.reserve, **({"tenant": tenant, "amount": 1, "ttl": 60} | arguments))


@pytest.mark.parametrize(
    "arguments",
    [{"ttl": 1}, {"ttl": DAYS_30}, {"ttl": None}, {"metadata": nested(32)}, {"metadata": {"a": "x" * 16_375}}],
)
def test_a_reserve_at_a_limit_is_taken(caller, ledger, tenant, arguments):
    hold = ledger.get(caller.reserve(tenant, 1, **({"ttl": 60} | arguments)).id)
    ttl = arguments.get("ttl", 60)
    assert hold.expires_at == (ttl and hold.held_at + timedelta(seconds=ttl))
    assert hold.metadata == arguments.get("metadata", {})


@pytest.mark.parametrize(
    "name", ["".join(chr(0x20000 + n * 163) for n in range(255)), "'; DROP TABLE x; --", '{"a",\\}%s\n', "NULL", " "]
)
def test_names_are_text_in_any_script(caller, ledger, tenant, name):
    ledger.set_budget(name, cap=None)
    reference = uuid4().hex + name[32:]
    own = caller.reserve(name, 1, ttl=60, reference=reference)
    linked = caller.reserve(tenant, 1, ttl=60, reference=name, also=[name])
    assert ledger.find(name, reference).id == own.id
    assert ledger.find(tenant, name).also == (name,)
    assert caller.settle(linked.id, 1).reference == name


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("0.0000000000005", "1e-12"),
        ("0.0000000000025", "3e-12"),
        ("0.00000000000049999999", "0"),
        ("1e2", "100"),
        ("999999999999999.99999999999949", "999999999999999.999999999999"),
    ],
)
def test_amounts_are_rounded_half_up_to_12_places(caller, ledger, tenant, given, stored):
    ledger.set_budget(tenant, cap=None)
    hold = caller.reserve(tenant, given, ttl=60)
    assert hold.amount == caller.settle(hold.id, given).charged == caller.balance(tenant).spent == Decimal(stored)


@pytest.mark.parametrize(
    ("given", "stored"),
    [(0.1 + 0.2, "0.3"), (1e-7, "1e-7"), ("1e-20000", "0"), ("0e999999", "0"), ("0." + "6" * 20_000, "0.666666666667")],
    ids=lambda value: str(value)[:12],
)
def test_python_takes_floats_and_any_number_of_places(ledger, tenant, given, stored):
    assert ledger.reserve(tenant, given, ttl=60).amount == Decimal(stored)


def test_the_hosts_decimal_context_changes_nothing(ledger, tenant):
    with decimal.localcontext(prec=2, capitals=0, traps=[decimal.FloatOperation, decimal.Inexact]):
        assert ledger.reserve(tenant, "1e-20000", ttl=60).amount == 0
        assert ledger.reserve(tenant, 12.345678901234567, ttl=1.5).amount == Decimal("12.345678901235")


def test_any_mapping_and_any_collection_will_do(ledger, tenant):
    hold = ledger.reserve(
        tenant, 1, ttl=timedelta(minutes=1), also={"acme": 1}.keys(), metadata=MappingProxyType({"a": 1})
    )
    assert (hold.also, hold.metadata) == (("acme",), {"a": 1})


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("amount", {"amount": True}),
        ("amount", {"amount": float("nan")}),
        ("amount", {"amount": "ten"}),
        ("tenant.*NUL", {"tenant": "a\0"}),
        ("tenant", {"tenant": "\ud800"}),
        ("reference.*NUL", {"reference": "a\0"}),
        ("reference", {"reference": 7}),
        ("reference is far too long", {"reference": "r" * 10**6}),
        ("metadata is far too long", {"metadata": {"a": "x" * 10**6}}),
        ("also.*8 budgets", {"also": [str(number) for number in range(10**4)]}),
        ("ttl", {"ttl": True}),
        ("ttl", {"ttl": "60"}),
        ("ttl", {"ttl": 10**400}),
        ("ttl", {"ttl": Decimal("sNaN")}),
        ("also", {"also": 7}),
        ("metadata.*NUL", {"metadata": {"a": "\0"}}),
        ("metadata", {"metadata": {"a": "\ud800"}}),
        ("metadata", {"metadata": {"a": float("inf")}}),
        ("metadata", {"metadata": {"a": object()}}),
        ("metadata.*32 levels", {"metadata": nested(5000)}),
    ],
)
def test_python_refuses_what_sql_could_not_be_given(ledger, tenant, refused, name, arguments):
    refused(name, ledger.reserve, **({"tenant": tenant, "amount": 1, "ttl": 60} | arguments))


def test_calls_that_only_python_has_keep_the_same_limits(ledger, tenant, refused):
    hold = ledger.settle(ledger.reserve(tenant, 1, ttl=60).id, 1)
    refused("amount", ledger.refund, hold.id, -1, reference="r")
    refused("reference", ledger.refund, hold.id, reference="r" * 256)
    refused("note", ledger.refund, hold.id, reference="r", note="n" * 16_385)
    refused("UUID", ledger.settle, "not an id", 1)
    for call in (ledger.grant, ledger.adjust):
        refused("amount", call, tenant, "-1e15", reference="r")
        refused("reference", call, tenant, 1, reference="")
        refused("tenant", call, "", 1, reference="r")


@pytest.mark.parametrize(
    "setting",
    [
        {"cap": -1},
        {"cap": True},
        {"cap": "1e15"},
        {"period": "year"},
        {"timezone": "Mars/Olympus"},
        {"timezone": "CEST"},
        {"timezone": "CET"},
        {"timezone": "UTC+3"},
        {"prepaid": True},
        {"prepaid": "yes"},
        {"also": [""]},
    ],
)
def test_a_bad_setting_is_refused(ledger, tenant, refused, setting):
    refused(next(iter(setting)), ledger.set_budget, tenant, **setting)


def test_sql_requires_a_reference_and_an_id(url, tenant):
    assert sql(url, "SELECT status, message FROM holdkeeper.reserve(%s, 1, '1 min', NULL)", tenant) == [
        ("invalid_input", "reference must be 1 to 255 characters.")
    ]
    assert sql(url, "SELECT status, message FROM holdkeeper.settle(NULL, 1)") == [
        ("invalid_input", "hold_id is required.")
    ]


def test_unknown_holds_and_tenants_are_named(caller, ledger, tenant):
    missing = uuid4()
    for call, *rest in [
        [caller.heartbeat],
        [caller.release],
        [caller.settle, 1],
        [caller.progress, 1],
        [caller.resize, 1],
    ]:
        with pytest.raises(UnknownHold, match=str(missing)):
            call(missing, *rest)
    with pytest.raises(UnknownTenant, match="nobody"):
        caller.balance("nobody")
    with pytest.raises(UnknownTenant, match="nobody"):
        caller.reserve(tenant, 1, ttl=60, also=["nobody"])
    assert figures(caller, tenant) == (0, 0, 100)
    assert ledger.get(missing) is ledger.find(tenant, "nothing") is None


@pytest.mark.parametrize(("timezone", "hour"), [("GMT", 0), ("utc", 0), ("Japan", 15)])
def test_a_time_zone_need_not_be_an_area_and_a_city(ledger, tenant, timezone, hour):
    assert ledger.set_budget(tenant, period="day", timezone=timezone).resets_at.hour == hour
