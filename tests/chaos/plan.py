"""The budgets and references of a run. Data only, since the auditor reads it too."""

from datetime import UTC, datetime

# A run takes place as a day, a week and a month end.
MIDNIGHT = datetime(2026, 6, 1, tzinfo=UTC).timestamp()
DAY_SECONDS = 86400
LEAST_KEPT_DAYS = 35  # by any prune
ZONES = ["UTC", "UTC", "Asia/Tokyo", "America/New_York", "Asia/Kathmandu"]
PERIODS = ["day", "week", "month", "lifetime"]

BUDGETS = {
    "org:north": {"prepaid": True, "warn_below": "15"},
    "org:south": {"cap": "30", "period": "month", "timezone": "Asia/Tokyo"},
    "model:large": {"cap": "30", "period": "week"},
    "model:small": {"prepaid": True},
    "team:東": {"cap": "20", "period": "day", "timezone": "America/New_York", "also": ["org:north"]},
    "key:1": {"cap": "3", "period": "lifetime", "also": ["team:東"]},
    "key:2": {"cap": None, "also": ["team:東"]},
    "key:3": {"prepaid": True, "warn_below": "8", "also": ["org:south"]},
    'key:"4"': {"cap": "10", "period": "day", "also": ["org:south"]},
    "solo:1": {"prepaid": True},
    "solo:2": {"cap": "3"},
    "overnight": {"cap": "10", "period": "day"},  # for one job that runs over midnight
    "quiet": {"cap": None},  # no worker uses it, so none can have it locked
    "roomy": {"cap": "1000000000", "period": "day"},  # only for the bulk workers, and never full
    "bulky": {"cap": None},  # only for the client that pauses in mid-reply
    "company": {"caps": {"day": "40", "month": "60"}, "warn_at": [80, 99]},
}
# Each time one is set, it gets new amounts for the caps of these periods.
DEFAULTS = {
    "user:": {"caps": ["day", "month"], "also": ["company"], "warn_at": [50, 99]},
    "user:1": {"caps": ["week"], "also": ["company"]},  # comes and goes
    "project:": {"caps": ["day", "week", "lifetime"], "warn_at": [90]},
    "seat:": {"caps": ["day"], "also": ["project:1"], "warn_at": [80]},  # comes and goes, with the file that is synced
    "run:": {"caps": ["lifetime"], "warn_at": [50], "delete_after": 2},
    "account:": {"prepaid": True, "warn_below": "12"},  # its threshold moves, and its credit does not expire
    "subscriber:": {"prepaid": True, "warn_below": "5"},
}
SYNCED_PREFIX, IDLE_PREFIX, IDLE_SECONDS = "seat:", "run:", DEFAULTS["run:"]["delete_after"]
USERS, SEATS, PROJECTS = ["user:1", "user:12", "user:2"], ["seat:1", "seat:2"], ["project:1", "project:2"]
ACCOUNTS, SUBSCRIBER_PREFIX = ["account:1"], "subscriber:"

TENANTS = [name for name in BUDGETS if name.startswith(("key:", "solo:"))]
POTS = [name for name in BUDGETS if name.startswith("model:")]
LIMITED = [name for name in BUDGETS if name not in ("key:2", "overnight", "quiet", "roomy", "bulky")]

JOB_PREFIX = "job:"  # covered by the policy
MODEL_CALL_PREFIX = "completion:"

# The ways of journal entries that are no calls: a release that a deadline may make, and a fact for the auditor.
NOT_CALLS = ("deadline", "witness")

# What each key can do, and its prefixes. Those leave out the organisations, the team and the company.
KEYS = {
    "admin": ("manage", ()),
    "billing": ("manage", ()),
    "worker": ("spend", ()),
    "partner": ("spend", ("key:", "solo:", "model:", *(prefix for prefix in DEFAULTS if prefix.endswith(":")))),
}
SERVERS_FILE = "servers.json"  # in the run's folder, with their ports and the keys' secrets
DELIVERIES_FILE = "deliveries.jsonl"  # in the run's folder, with each attempt that the webhook's receiver got
ARCHIVES = "archives"  # a folder in the run's


def _planned(name):
    prefix = max(filter(name.startswith, DEFAULTS), key=len, default=None)
    return BUDGETS.get(name, DEFAULTS.get(prefix, {}))


def links_of(name):
    """Those that it has whenever it has any."""
    return _planned(name).get("also", ())


def is_prepaid(name):
    return "prepaid" in _planned(name)
