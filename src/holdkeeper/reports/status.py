"""Is it working? Answered from the database alone."""

from dataclasses import dataclass, field
from typing import Any

from holdkeeper.audit.chain import Lags, lags
from holdkeeper.db.connection import Database
from holdkeeper.events.store import Delivery, delivery
from holdkeeper.policy.cover import covers
from holdkeeper.sweep import HoldsHidden, backlog
from holdkeeper.values import format_duration, without_passwords

_GONE_SECONDS = 10  # a daemon reports every second
_LONGEST_PENDING_SECONDS = 30 * 60
_LONGEST_POLICY_IDLE_SECONDS = 10 * 60
_LONGEST_STALL_SECONDS = 60
_LONGEST_FAILING_RELAY_SECONDS = 5
_OLD_HOLD_SECONDS = 60 * 60
_REPEATED = 2  # from this many failures on, a warning becomes a problem
_REPEATED_DELIVERY = 3  # the second attempt comes only 2 s after the first


@dataclass(slots=True)
class Status:
    healthy: bool
    pending: int | None  # None if row-level security hides the holds
    oldest_pending_seconds: float | None
    daemons: list[dict[str, Any]]
    policies: list[dict[str, Any]]
    audit: Lags
    webhook: Delivery = field(default_factory=Delivery)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def status(database: Database) -> Status:
    daemons = database.rows(
        """SELECT host, pid, started_at, seen_at, tick_seconds, last_tick_id, last_tick_at, consecutive_failures,
                  last_error, extract(epoch FROM at - coalesce(last_tick_at, started_at))::float8 AS seconds_since_tick
           FROM holdkeeper.daemon, holdkeeper.clock() at
           WHERE seen_at > at - make_interval(secs => %s) ORDER BY started_at""",
        [_GONE_SECONDS],
    )
    found = Status(True, None, None, daemons, [], lags(database))
    can_read_ledger = database.kind() == "ledger"
    if can_read_ledger:
        found.webhook = delivery(database)
    try:
        found.pending, found.oldest_pending_seconds = backlog(database)
    except HoldsHidden as error:
        found.problems.append(f"The number of pending holds is unknown. {error}")
        can_read_ledger = False
    if can_read_ledger:
        found.policies = covers(database)
    _judge_daemons(found, database)
    _judge_expiry(found, database)
    _judge_policies(found)
    _judge_audit(found)
    _judge_webhook(found)
    if can_read_ledger:
        _judge_old_holds(found, database)
    found.healthy = not found.problems
    return found


def _judge_daemons(found: Status, database: Database) -> None:
    troubles = []
    for daemon in found.daemons:
        name = f"The daemon on {daemon['host']} (pid {daemon['pid']})"
        if daemon["consecutive_failures"]:
            troubles.append(
                f"{name} is failing its ticks ({daemon['consecutive_failures']} in a row): {daemon['last_error']}"
            )
        elif daemon["seconds_since_tick"] > daemon["tick_seconds"] + _LONGEST_STALL_SECONDS:
            troubles.append(f"{name} has not ticked for {format_duration(daemon['seconds_since_tick'])}; restart it.")
    if not found.daemons:
        found.problems.append(_no_daemon_problem(database))
    elif len(troubles) == len(found.daemons):
        found.problems += [f"No daemon is ticking. {trouble}" for trouble in troubles]
    else:
        found.warnings += troubles
    if len(found.daemons) > 1:
        found.warnings.append(f"{len(found.daemons)} daemons are running. That is safe, but one is enough.")


def _no_daemon_problem(database: Database) -> str:
    # A daemon that shuts down cleanly deletes its row, so one that is left was killed, or cannot write.
    last_report = "".join(
        f" The one on {last['host']} (pid {last['pid']}) last reported {format_duration(last['seconds'])} ago."
        for last in database.rows(
            """SELECT host, pid, extract(epoch FROM holdkeeper.clock() - seen_at)::float8 AS seconds
               FROM holdkeeper.daemon ORDER BY seen_at DESC LIMIT 1"""
        )
    )
    return (
        f"No daemon is running, or none can report to this database, so no hold expires.{last_report} "
        "Start `holdkeeper run`; if it is running, its log has the cause, such as a role that lost its rights."
    )


def _judge_expiry(found: Status, database: Database) -> None:
    if (waited := found.oldest_pending_seconds or 0) > _LONGEST_PENDING_SECONDS:
        found.problems.append(
            f"The oldest pending hold (of {found.pending}) has waited {format_duration(waited)} to expire; "
            "look for a stopped daemon or a long transaction."
        )
    for worst in database.rows(
        """SELECT hold_id, failures, error, count(*) OVER () AS holds FROM holdkeeper.expiry_failure
           ORDER BY failures DESC, hold_id LIMIT 1"""
    ):
        (found.problems if worst["failures"] >= _REPEATED else found.warnings).append(
            f"Holds are failing to expire ({worst['holds']} in all); "
            f"hold {worst['hold_id']} failed at attempt {worst['failures']}: {without_passwords(worst['error'])}"
        )


def _judge_policies(found: Status) -> None:
    for policy in found.policies:
        name = f"The policy for the prefix {policy['prefix']!r}"
        if policy["idle_seconds"] > _LONGEST_POLICY_IDLE_SECONDS:
            found.problems.append(
                f"{name} has not run for {format_duration(policy['idle_seconds'])}, and no sweeper expires its holds; "
                "start a daemon with its --policy, or use `holdkeeper policy drop`."
            )
        if policy["failures"]:
            (found.problems if policy["failures"] >= _REPEATED else found.warnings).append(
                f"{name} is failing ({policy['failures']} times so far), so holds are kept: {policy['last_error']}"
            )


def _judge_audit(found: Status) -> None:
    audit = found.audit
    if found.daemons and audit.unsealed_seconds > _LONGEST_STALL_SECONDS:
        found.problems.append(
            f"A change has waited {format_duration(audit.unsealed_seconds)} to be sealed; see the daemon's log."
        )
    if audit.relay_stalled_seconds > (_LONGEST_FAILING_RELAY_SECONDS if audit.relay_error else _LONGEST_STALL_SECONDS):
        found.problems.append(
            f"The relay is stuck after seq {audit.relay_position}, {audit.relay_lag_records} records behind "
            f"({audit.relay_error or 'no daemon is relaying'}); mend the writer, "
            "or start a daemon with HOLDKEEPER_AUDIT_RELAY=off."
        )


def _judge_webhook(found: Status) -> None:
    webhook = found.webhook
    held_up = webhook.pending - webhook.rejected
    waiting = f"{held_up} in all, the oldest for {format_duration(webhook.oldest_pending_seconds)}"
    is_late = webhook.oldest_pending_seconds > _LONGEST_STALL_SECONDS
    if (unattended := webhook.unattended_seconds or 0) > _GONE_SECONDS:
        if held_up:  # only a warning, since the URL may have been taken away on purpose
            found.warnings.append(
                f"Events are waiting for the webhook ({waiting}), and no daemon has looked at them for "
                f"{format_duration(unattended)}; give one HOLDKEEPER_WEBHOOK_URL, or see its log if it has that. "
                "If you want no webhook, this warning ends within 3 days."
            )
    elif webhook.failing:
        (found.problems if is_late or webhook.most_attempts >= _REPEATED_DELIVERY else found.warnings).append(
            f"The webhook is failing, so events are waiting ({waiting}). {webhook.last_error} "
            "See `holdkeeper events`, and try `holdkeeper events test`."
        )
    elif is_late:
        found.warnings.append(f"The webhook is behind, so events are waiting ({waiting}).")
    if webhook.rejected:
        found.warnings.append(
            f"Some events have failed ({webhook.rejected} in all), though the webhook has delivered later ones. "
            "They are tried again; see `holdkeeper events --delivery pending`."
        )
    if webhook.given_up:
        found.warnings.append(
            f"Events were given up after 3 days without delivery ({webhook.given_up} in the last day); "
            "see `holdkeeper events --delivery failed`."
        )


def _judge_old_holds(found: Status, database: Database) -> None:
    [old] = database.rows(
        """SELECT count(*) FILTER (WHERE covered_by IS NOT NULL AND expires_at < at) AS kept,
                  count(*) FILTER (WHERE covered_by IS NULL AND expires_at IS NULL) AS unwatched
           FROM holdkeeper.holds
           WHERE state = 'held' AND held_at < (SELECT holdkeeper.clock() - make_interval(secs => %s))
             AND (expires_at IS NULL OR expires_at < at)""",
        [_OLD_HOLD_SECONDS],
    )
    for count, which in (
        (old["kept"], "are lapsed but kept by their policy"),
        (old["unwatched"], "have no lease and no policy, so nothing will close them"),
    ):
        if count:
            found.warnings.append(f"Holds over an hour old {which} ({count} in all); see `holdkeeper holds list`.")
