"""Schemathesis loads this. It puts real names, ids and keys into most requests, so that they get past 401 and 404."""

import json
import os
from random import Random

import schemathesis

REAL = json.loads(os.environ["FUZZ_REAL_VALUES"])
_random = Random(REAL["seed"])
# Names that most requests are better off without, as a made-up value is refused before anything else is looked at.
_SELDOM_KEPT = ("after", "name")


@schemathesis.hook
def before_call(context, case, kwargs):
    case.headers["Authorization"] = f"Bearer {_random.choice(REAL['keys'])}"
    values = REAL["values"] | REAL["by_operation"].get(case.operation.definition.raw["operationId"], {})
    for fields in (case.path_parameters, case.query, case.body):
        if not isinstance(fields, dict):
            continue
        for name, value in list(fields.items()):
            if name in _SELDOM_KEPT and _random.random() < 0.8:
                del fields[name]
            # A value of another type is the point of its request.
            elif name in values and isinstance(value, type(values[name][0])) and _random.random() < 0.8:
                fields[name] = _random.choice(values[name])
