"""What the webhook's receiver got, against the events that exist."""

import json
from collections import defaultdict

from chaos.auditor.findings import TICK_SECONDS
from chaos.plan import DELIVERIES_FILE, MIDNIGHT

_EVENTS = "SELECT id::text, extract(epoch FROM at)::float, type, tenant_id, delivery FROM every_event"
# The daemons start just before midnight, and send no event that is over an hour old by then.
_SENT_FROM = MIDNIGHT - 1800


def check_deliveries(connection, folder, caught_up_at, findings):
    """The daemons go on after `caught_up_at`, so later attempts may be at events that the snapshot lacks."""
    bodies, accepted, sent_earlier = defaultdict(set), set(), set()
    *whole_lines, _ = (folder / DELIVERIES_FILE).read_text().split("\n")
    for at, id, status, body in map(json.loads, whole_lines):
        findings.events["event delivered again"] += id in accepted
        findings.events["failed delivery"] += status != 200
        bodies[id].add(body)
        if status == 200:
            accepted.add(id)
        if at < caught_up_at:
            sent_earlier.add(id)
    findings.events["delivered event"] += len(accepted)

    for id, at, type, tenant, delivery in connection.execute(_EVENTS):
        sent_earlier.discard(id)
        if id not in accepted and (delivery == "delivered" or _SENT_FROM <= at < caught_up_at - TICK_SECONDS):
            findings.violate("events", f"{type} {id} of {tenant} is {delivery}, and the receiver never accepted it")
        told = [(message["type"], message["data"]["tenant"]) for message in map(json.loads, bodies[id])]
        if told not in ([], [(type, tenant)]):
            findings.violate("events", f"{type} {id} of {tenant} was sent as {bodies[id]}")
    for id in sent_earlier:
        findings.violate("events", f"{bodies[id]} was sent, and does not exist")
