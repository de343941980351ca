"""What an audit found, and what it saw on the way."""

from collections import Counter, defaultdict

from chaos.plan import NOT_CALLS

PROMISES = {
    "1": "A reserve never takes a budget past what it has available.",
    "2": "A hold closes once.",
    "3": "A reported cost is recorded exactly once, and an estimate never.",
    "4": "No failure releases money.",
    "5": "A change and its audit row commit together or not at all.",
    "6": "Only the database's clock decides, and it is read after locks are won.",
    "on disk": "A call that has returned is on disk.",
    "settings": "A budget has the settings that it was given, and otherwise those of its default.",
    "events": "Each event that is due exists exactly once, and no other does. It is delivered at least once.",
    "keys": "The chain names the key that made each change, and a key sees nothing outside its prefixes.",
    "pruning": "Pruning takes only what is old and finished, and its archives are what the chain states.",
    "answers": "A call gets one of its documented answers, and a true one.",
}
MOST_EXAMPLES = 5
# The machine's clock may be corrected a little during a run.
CLOCK_SLACK_SECONDS = 0.02
# A tick is over within this time.
TICK_SECONDS = 10


class Findings:
    def __init__(self):
        self.violations, self.examples = Counter(), defaultdict(list)
        self.calls, self.ways, self.outcomes, self.events = Counter(), Counter(), Counter(), Counter()
        self.holds = self.records = 0

    def violate(self, promise, text):
        self.violations[promise] += 1
        if len(self.examples[promise]) < MOST_EXAMPLES:
            self.examples[promise].append(text)

    def count(self, call):
        if call.way in NOT_CALLS:
            return
        self.calls[call.op] += 1
        self.ways[call.way] += 1
        self.outcomes[call.outcome] += 1
        if event := _EVENTS.get(call.outcome):
            self.events[event] += 1
        if call.way == "end":
            self.events["block ended by end()"] += call.is_done
        elif call.way == "http":
            self.events["HTTP call"] += call.is_done
            if call.outcome == "unknown" and call.answer:
                self.events[f"HTTP call with no answer: {call.answer['cause']}"] += 1


_EVENTS = {
    "over_budget": "refusal for lack of room",
    "blocked": "refusal by a block",
    "refused_outside": "refusal outside a key's prefixes",
    "replayed": "replay",
    "unknown": "unknown outcome",
}
