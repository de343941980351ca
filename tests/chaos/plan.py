"""The budgets and references of a run. Data only, since the auditor reads it too."""

from datetime import UTC, datetime

# A run takes place as a day, a week and a month end.
MIDNIGHT = datetime(2026, 6, 1, tzinfo=UTC).timestamp()
ZONES = ["UTC", "UTC", "Asia/Tokyo", "America/New_York", "Asia/Kathmandu"]
PERIODS = ["day", "week", "month", "lifetime"]

BUDGETS = {
    "org:north": {"prepaid": True},
    "org:south": {"cap": "30", "period": "month", "timezone": "Asia/Tokyo"},
    "model:large": {"cap": "30", "period": "week"},
    "model:small": {"prepaid": True},
    "team:東": {"cap": "20", "period": "day", "timezone": "America/New_York", "also": ["org:north"]},
    "key:1": {"cap": "3", "period": "lifetime", "also": ["team:東"]},
    "key:2": {"cap": None, "also": ["team:東"]},
    "key:3": {"prepaid": True, "also": ["org:south"]},
    'key:"4"': {"cap": "10", "period": "day", "also": ["org:south"]},
    "solo:1": {"prepaid": True},
    "solo:2": {"cap": "3"},
    "overnight": {"cap": "10", "period": "day"},  # for one job that runs over midnight
    "quiet": {"cap": None},  # no worker uses it, so none can have it locked
    "bulky": {"cap": None},  # only for the client that pauses in mid-reply
}
TENANTS = [name for name in BUDGETS if name.startswith(("key:", "solo:"))]
POTS = [name for name in BUDGETS if name.startswith("model:")]
LIMITED = [name for name, settings in BUDGETS.items() if settings.get("cap", "credit") and name != "overnight"]

JOB_PREFIX = "job:"  # covered by the policy
