"""The receiver of the daemons' webhook. It fails the first attempt at some events, and keeps a file of all attempts."""

import json
import threading
from contextlib import contextmanager
from random import Random

from support.receiver import Receiver

from chaos.journal import true_time
from chaos.plan import DELIVERIES_FILE

FAILURE_ODDS = 0.2


@contextmanager
def receiver(folder, seed):
    random, seen, lock = Random(seed), set(), threading.Lock()

    def answer(request):
        if len(request.body) != int(request.headers.get("content-length", -1)):  # its daemon was killed in mid-request
            return 400
        with lock:
            status = 500 if request.id not in seen and random.random() < FAILURE_ODDS else 200
            seen.add(request.id)
            print(json.dumps([true_time(), request.id, status, request.body.decode()]), file=file, flush=True)
        return status

    with (folder / DELIVERIES_FILE).open("w") as file, Receiver(answer) as listening:
        yield listening
