"""Who the chain says made each change, and what a key with prefixes was shown."""

from chaos.plan import KEYS


def check_actor(findings, name, record, causes):
    """`causes` are the calls that can have made this record. That there are none is for other checks to report."""
    actors = {cause.actor for cause in causes}
    if actors and record["actor"] not in actors:
        findings.violate("keys", f"{name}: {record['kind']} names {record['actor']}, but {sorted(actors)} asked for it")
    findings.events["change by a key"] += record["actor"].startswith("key:")


def check_prefixes(findings, subject, call):
    prefixes = KEYS[call.arguments["key"]][1] or ("",)
    shown = [call.answer.get("tenant"), *call.answer.get("also", ())] if call.answer else []
    if outside := [name for name in shown if name and not name.startswith(prefixes)]:
        findings.violate("keys", f"{subject}: it was shown {outside}, which are outside its prefixes: {call}")
    if call.outcome == "refused_outside" and prefixes == ("",):
        findings.violate("answers", f"{subject}: a key with no prefixes was refused with no figures: {call}")
