"""Reads the archives by docs/pruning.md, and checks that only what may be pruned is in them.

The other checks read the views `every_audit`, `every_hold` and so on, which have a table's rows and its archived ones.
So a row that is in neither place, or in both, fails them.
"""

import gzip
import json
from hashlib import sha256
from operator import attrgetter

from chaos.auditor.credit import moment
from chaos.auditor.findings import CLOCK_SLACK_SECONDS
from chaos.plan import DAY_SECONDS, LEAST_KEPT_DAYS

_TABLES = ("audit", "hold", "charge", "event", "daily_total", "credit_grant", "refusal_count")
_LASTING_RECEIPTS = ("grant", "adjust", "refund")
# No run lasts long enough for a checkpoint's own record to be pruned.
_CHECKPOINTS = """
    SELECT (ts_ns / 1e9)::float, extra -> 'checkpoint' FROM holdkeeper.audit
    WHERE extra ->> 'kind' = 'ai.checkpoint' ORDER BY seq"""
_WITH_ARCHIVED = """
    CREATE TEMPORARY TABLE archived_{table} ON COMMIT DROP AS
    SELECT fields.*, pruned_at, pruned_before FROM archived, jsonb_populate_record(NULL::holdkeeper.{table}, row) fields
    WHERE source = '{table}';
    ANALYZE archived_{table};
    CREATE TEMPORARY VIEW every_{table} AS
    SELECT *, NULL::float AS pruned_at, NULL::float AS pruned_before FROM holdkeeper.{table}
    UNION ALL SELECT * FROM archived_{table}"""


class Archives:
    def __init__(self, connection, folder, prunes, findings):
        """`prunes` are the calls that asked for one."""
        self._connection, self._findings = connection, findings
        self._erasable_before = 0
        self._lasting = set()  # the budgets that have lost a row which goes only when its budget is erased
        checkpoints = connection.execute(_CHECKPOINTS).fetchall()
        connection.execute(
            """CREATE TEMPORARY TABLE archived (source text, row jsonb, pruned_at float, pruned_before float)
               ON COMMIT DROP"""
        )
        with connection.cursor().copy("COPY archived FROM STDIN") as copy:
            for at, checkpoint in checkpoints:
                before = moment(checkpoint["before"])
                self._check_was_asked_for(at, before, prunes)
                self._erasable_before = max(self._erasable_before, before)
                for line in self._lines(folder / checkpoint["archive"], checkpoint["archive_sha256"]):
                    self._check_row(line["table"], line["row"], before)
                    copy.write_row((line["table"], json.dumps(line["row"]), at, before))
        for table in _TABLES:
            connection.execute(_WITH_ARCHIVED.format(table=table))
        findings.events["step of pruning"] += len(checkpoints)

    def check_erasures(self, budgets):
        """`budgets` are all that the chain names, as replayed."""
        stored = {name for (name,) in self._connection.execute("SELECT tenant_id FROM holdkeeper.budget")}
        for name in budgets.keys() - stored:
            self._findings.events["erased budget"] += 1
            if budgets[name].settings or budgets[name].changed_at >= self._erasable_before:
                self._violate(f"{name} was erased, though it was not deleted or had recent history")
        for name in self._lasting & stored & budgets.keys():
            self._violate(f"{name} is not erased, and has lost totals, credit or receipts that must stay")

    def _check_was_asked_for(self, at, before, prunes):
        def explains(call):
            chosen_at = before + call.arguments["keep_seconds"]
            return call.asked_at - CLOCK_SLACK_SECONDS <= chosen_at <= at + CLOCK_SLACK_SECONDS

        if at - before < LEAST_KEPT_DAYS * DAY_SECONDS or not any(map(explains, prunes)):
            self._violate(f"a step at {at} kept {at - before:.3f} s, which no prune asked for")
        else:
            latest = max((call for call in prunes if call.asked_at <= at), key=attrgetter("asked_at"))
            self._findings.events["step of a prune that was cut short"] += not latest.is_done

    def _lines(self, path, digest):
        if not path.exists() or sha256(packed := path.read_bytes()).hexdigest() != digest:
            self._violate(f"{path.name} is missing, or is not what its checkpoint states")
            return []
        return map(json.loads, gzip.decompress(packed).splitlines())

    def _check_row(self, table, row, before):
        if table == "audit":
            may_go = row["ts_ns"] / 1e9 < before
        elif table == "hold":  # its records are checked with its history
            may_go = row["state"] != "held"
        elif table in ("charge", "event") or (table == "receipt" and row["op"] not in _LASTING_RECEIPTS):
            may_go = moment(row["at"]) < before
        else:
            may_go = True
            self._lasting.add(row["tenant_id"])
        if not may_go:
            self._violate(f"this row of {table} was pruned, though it is open or recent: {row}")
        self._findings.events["pruned adjustment"] += table == "charge" and row["kind"] == "adjust"
        self._findings.events["pruned event"] += table == "event"

    def _violate(self, text):
        self._findings.violate("pruning", text)


def check_pruning_of_hold(case):
    """A hold goes only once all its history is old, and only then may a call fail to find it."""
    row, seen = case.rows[0] if case.rows else {}, case.findings.events
    pruned_at = row.get("pruned_at")
    for call in case.calls:
        if call.outcome == "unknown_hold" and pruned_at and pruned_at <= call.told_at + CLOCK_SLACK_SECONDS:
            seen["call on a pruned hold"] += 1
        elif call.outcome == "unknown_hold":
            case.violate("on disk", f"{call.op} did not find a hold that had been acknowledged")
    if not row or not case.records:
        return
    first, last = case.records[0], case.records[-1]
    if pruned_at:
        seen["pruned hold"] += 1
        if last["at"] >= row["pruned_before"] or not last["is_pruned"]:
            case.violate("pruning", f"it was pruned, though {last} is recent")
    elif first["is_pruned"]:
        seen["open hold kept by pruning"] += row["state"] == "held"
        seen["late call on an old hold"] += last["at"] - first["at"] > LEAST_KEPT_DAYS * DAY_SECONDS
