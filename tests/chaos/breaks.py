"""Deliberate faults in the product, to show that the auditor notices. They change only the run's own database.

They are triggers on tables, or replace a whole function, so they do not depend on the text of any.
PostgreSQL refuses one whose table or column has gone, and a run fails if its break is not caught.
"""

from typing import NamedTuple

from chaos.plan import MIDNIGHT


class Break(NamedTuple):
    promise: str
    sql: str
    faults: tuple[str, ...] = ()  # what it takes to show
    needs_workers: bool = False
    needs_daemons: bool = False
    needs_http_servers: bool = False
    needs_a_prune: bool = False


def _trigger(event, when, action):
    return f"""
        CREATE FUNCTION public.sabotage() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN NEW; END $$;
        CREATE TRIGGER sabotage BEFORE {event} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION public.sabotage()"""


def clock_reading(time):
    return f"""
        SELECT 'holdkeeper.clock()'::regprocedure;
        CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql
            AS $$ SELECT {time} + public.clock_offset() $$"""


_HOLD_UPDATE, _BUDGET_UPDATE = "UPDATE ON holdkeeper.hold", "UPDATE ON holdkeeper.budget"
_SETTLES = "OLD.settled_at IS NULL AND NEW.settled_at IS NOT NULL"
_RELEASES = "OLD.state = 'held' AND NEW.state = 'refunded'"
_CHARGE_ESTIMATE = """
    INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, reference, day)
    VALUES (now(), NEW.tenant_id, NEW.also, NEW.estimated_usd, 'settle', NEW.id, NEW.idempotency_key, current_date)"""
_DATE_IT_TODAY = f"NEW.at := greatest(NEW.at, to_timestamp({MIDNIGHT}))"
_CALLERS_SKEW = "coalesce(current_setting('chaos.skew_seconds', true), '0')::float * interval '1 s'"
_EVENT_INSERT = "INSERT ON holdkeeper.event"
_COPY_EVENT = (
    "INSERT INTO holdkeeper.event (at, type, tenant_id, data) VALUES (NEW.at, NEW.type, NEW.tenant_id, NEW.data)"
)
_SKIP_FLUSH = """
    SELECT 'holdkeeper.flush(integer)'::regprocedure;
    CREATE OR REPLACE FUNCTION holdkeeper.flush(sender integer) RETURNS boolean LANGUAGE sql AS 'SELECT true'"""
_PRUNING_STEP = "INSERT ON holdkeeper.checkpoint"
_DELETE_A_HOLD = """
    DELETE FROM holdkeeper.hold
    WHERE id = (SELECT id FROM holdkeeper.hold WHERE state <> 'held' ORDER BY created_at DESC LIMIT 1)"""
_FORGET_SPEND = "UPDATE holdkeeper.budget SET spent = 0 WHERE prepaid"
_CUT_EVERYTHING = """
    SELECT 'holdkeeper.choose_cut(timestamptz)'::regprocedure;
    CREATE OR REPLACE FUNCTION holdkeeper.choose_cut(before timestamptz, OUT old_seq bigint, OUT cut_seq bigint)
    LANGUAGE sql AS 'SELECT seq, seq FROM holdkeeper.chain_head'"""

BREAKS = {
    "open-holds-ignored": Break("1", _trigger(_BUDGET_UPDATE, "NEW.held > 0", "NEW.held := 0")),
    "give-back-makes-room": Break("1", _trigger("INSERT ON holdkeeper.charge", "NEW.amount > 0", _DATE_IT_TODAY)),
    "block-ignored": Break("1", _trigger(_BUDGET_UPDATE, "NEW.mode = 'blocked'", "NEW.mode := 'enforce'")),
    "expiry-ignored": Break(
        "1", _trigger(_BUDGET_UPDATE, "NEW.prepaid AND isfinite(NEW.current_until)", "NEW.current_until := 'infinity'")
    ),
    "kept-credit-shared": Break("1", _trigger(_BUDGET_UPDATE, "NEW.has_kept_credit", "NEW.has_kept_credit := false")),
    "closed-twice": Break(
        "2", _trigger(_HOLD_UPDATE, f"OLD.state <> 'held' AND {_SETTLES}", "NEW.state := 'reconciled'")
    ),
    "settled-twice": Break("3", _trigger(_HOLD_UPDATE, _SETTLES, "NEW.settled_at := NULL")),
    "estimate-charged": Break("3", _trigger(_HOLD_UPDATE, _RELEASES, _CHARGE_ESTIMATE)),
    "cover-ignored": Break(
        "4",
        _trigger("INSERT ON holdkeeper.policy", "NEW.prefix <> ''", "NEW.prefix := 'other:'"),
        needs_workers=True,
        needs_daemons=True,
    ),
    "record-dropped": Break(
        "5", _trigger("INSERT ON holdkeeper.audit_pending", "NEW.kind = 'hold_released'", "RETURN NULL")
    ),
    "record-altered": Break("5", _trigger("INSERT ON holdkeeper.audit", "NEW.seq = 30", "NEW.path := 'altered.md'")),
    "callers-clock": Break("6", clock_reading(f"clock_timestamp() + {_CALLERS_SKEW}"), needs_workers=True),
    "clock-before-locks": Break("6", clock_reading("statement_timestamp()"), ("long_transaction",), needs_workers=True),
    "settle-not-flushed": Break(
        "on disk",
        _trigger(_HOLD_UPDATE, _SETTLES, "PERFORM set_config('synchronous_commit', 'off', true)"),
        ("crash_server",),
    ),
    "flush-skipped": Break("on disk", _SKIP_FLUSH, ("crash_server",)),
    "default-ignored": Break(
        "settings", _trigger("UPDATE ON holdkeeper.budget_default", "true", "NEW.version := OLD.version")
    ),
    "warning-doubled": Break(
        "events", _trigger(_EVENT_INSERT, "NEW.type = 'budget.warning' AND pg_trigger_depth() = 0", _COPY_EVENT)
    ),
    "refusal-event-dropped": Break(
        "events", _trigger(_EVENT_INSERT, "NEW.data -> 'observed' = 'false'", "RETURN NULL")
    ),
    "delivery-assumed": Break("events", _trigger("INSERT ON holdkeeper.event", "true", "NEW.delivery := 'delivered'")),
    "key-misnamed": Break(
        "keys",
        _trigger("INSERT ON holdkeeper.audit_pending", "NEW.actor = 'key:worker'", "NEW.actor := 'key:admin'"),
        needs_workers=True,
        needs_http_servers=True,
    ),
    "hold-not-archived": Break("5", _trigger(_PRUNING_STEP, "true", _DELETE_A_HOLD), needs_a_prune=True),
    "pruned-spend-forgotten": Break("5", _trigger(_PRUNING_STEP, "true", _FORGET_SPEND), needs_a_prune=True),
    "pruned-days-unreported": Break(
        "answers", _trigger("INSERT ON holdkeeper.pruned_total", "true", "NEW.own_charged := 0"), needs_a_prune=True
    ),
    "recent-records-pruned": Break("pruning", _CUT_EVERYTHING, needs_a_prune=True),
}
