"""The faults. Each ends by itself, and returns whether it landed. Its choices come from `random` alone."""

import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

from support import crash, sql, wait_until

from chaos import paused_client, pruner, stories
from chaos.cluster import await_serving
from chaos.journal import true_time

SECONDS_BETWEEN_FAULTS = 0.25
# How many of each kind a storm has.
STORM = {
    "kill_worker": 2,
    "stop_worker": 2,
    "pause_in_reply": 1,
    "kill_daemon": 1,
    "stop_daemon": 1,
    "kill_http_server": 1,
    "stop_http_server": 1,
    "terminate_http_server": 1,
    "kill_prune": 2,
    "stop_prune": 1,
    "crash_server": 1,
    "cut_off_worker": 1,
    "drop_connections": 4,
    "silence_connections": 2,
    "lose_reply": 8,
    "long_transaction": 2,
    "hang_policy": 1,
    "fail_policy": 1,
}
# The way of the last settle before each crash in turn. With None, the crash comes in the midst of the work.
LAST_SETTLES = ["sql", "plain", None, "procedure", None, None]
# Where in a prune a fault can land: after the pruner has logged this so many times.
PLACES_IN_A_PRUNE = [(title, step) for title in ("Archiving", "Deleting", "Deleting") for step in (1, 2, 4)]
PLACES_IN_A_PRUNE += [(pruner.BEGAN, 1), ("Erasing", 1)]
MOST_SECONDS_TO_A_STEP = 5
REQUESTS = [
    '"reserve"',
    '"settle"',
    '"progress"',
    '"resize"',
    '"refund"',
    '"grant"',
    '"adjust"',
    "set_budget",
    "COMMIT",
]


class Faults:
    def __init__(self, cluster, seed, past=None):
        self.counts = Counter()
        self.outages = []  # of (a time when the server was dead, a later one)
        self.crashes_that_lost_wal = 0
        self._cluster, self._random, self._past = cluster, Random(seed), past
        self._turns = {kind: threading.Lock() for kind in STORM}

    @property
    def missed(self):
        """The kinds that have yet to land. A crash counts only if it lost unflushed WAL."""
        landed = dict(self.counts, crash_server=self.crashes_that_lost_wal)
        return [kind for kind in STORM if not landed.get(kind)]

    def storm(self, kinds):
        """Faults of different kinds overlap. All have ended when this returns."""
        deck = [kind for kind in kinds for _ in range(STORM[kind])]
        self._random.shuffle(deck)
        with ThreadPoolExecutor(len(deck) or 1) as threads:
            running = []
            for kind in deck:
                running.append(threads.submit(self._inject, kind, Random(self._random.random())))
                time.sleep(self._random.uniform(0, 2 * SECONDS_BETWEEN_FAULTS))
        self.counts.update(kind for kind, fault in zip(deck, running, strict=True) if fault.result())
        for proxy in self._cluster.proxies:
            proxy.heal()

    def _inject(self, kind, random):
        with self._turns[kind]:
            return getattr(self, kind)(random) is not False

    def kill_worker(self, random):
        _kill(random.choice(self._cluster.workers))

    def kill_daemon(self, random):
        _kill(random.choice(self._cluster.daemons))

    def stop_worker(self, random):
        _stop(random.choice(self._cluster.workers), random.uniform(0.1, 2.5))

    def pause_in_reply(self, random):
        with self._turns["crash_server"]:
            if not (hold_id := self._cluster.play(stories.bulky_hold)):
                return False
            with paused_client.in_mid_reply(self._cluster.url, hold_id):
                paused_client.check_is_free(self._cluster.url, "bulky")
        return True

    def stop_daemon(self, random):
        _stop(random.choice(self._cluster.daemons), random.uniform(0.5, 4))

    def kill_http_server(self, random):
        with self._serving(random) as server:
            server.kill()
            server.start()

    def stop_http_server(self, random):
        with self._serving(random) as server:
            _pause(server.process, random.uniform(0.1, 2.5))

    def terminate_http_server(self, random):
        with self._serving(random) as server:
            server.terminate()
            server.start()

    @contextmanager
    def _serving(self, random):
        """An HTTP server that is at work. If one is still starting after another fault, it is the other."""
        servers = random.sample(self._cluster.http_servers, 2)
        server = max(servers, key=lambda server: server.times_logged("process_start") and not server.lock.locked())
        with server.lock:
            await_serving(server)
            yield server

    def kill_prune(self, random):
        with self._in_mid_prune(random) as node:
            node.kill()
            has_landed = _is_pruning(node)
            node.start()
        self._cluster.play(self._past.revisit)  # its last step may still be running in the server
        return has_landed

    def stop_prune(self, random):
        """Meanwhile, holds change that it has archived. Then it loses the reply to a step, and goes on to its end."""
        with self._in_mid_prune(random) as node:
            node.process.send_signal(signal.SIGSTOP)
            has_landed = _is_pruning(node)
            self._cluster.play(self._past.revisit)
            time.sleep(random.uniform(0.1, 1.5))
            self._cluster.daemon_proxy.lose_reply('"after_seq"')
            node.process.send_signal(signal.SIGCONT)
            self._cluster.play(self._past.revisit)
        return has_landed

    @contextmanager
    def _in_mid_prune(self, random):
        """Orders a prune, and gives the pruner at a random moment in one of its steps."""
        node, (title, step) = self._cluster.pruner, random.choice(PLACES_IN_A_PRUNE)
        with node.lock:
            wait_until(lambda: node.check() or node.times_logged(pruner.READY), 120, "the pruner")
            with self._turns["crash_server"]:
                cut = self._past.next_cut()
            goal, give_up_at = node.times_logged(title) + step, time.monotonic() + MOST_SECONDS_TO_A_STEP
            pruner.order(self._cluster.folder, cut)
            while node.times_logged(title) < goal and time.monotonic() < give_up_at:
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.02))
            yield node

    def crash_server(self, random):
        """Half of the crashes come right after a settle, when no other commit can have flushed it by chance."""
        cluster, number = self._cluster, len(self.outages)
        if way := LAST_SETTLES[number % len(LAST_SETTLES)]:
            self._silence(True)
            time.sleep(0.2)
            cluster.play(stories.quiet_request, way)
        sql(cluster.url, "INSERT INTO canary VALUES (%s)", number)  # committed, but not flushed
        crash(cluster.server)
        self._silence(False)
        died = true_time()
        time.sleep(random.choice([0, 0, 2.5]))
        self.outages.append((died, true_time()))
        cluster.server.start()
        self.crashes_that_lost_wal += not sql(cluster.url, "SELECT FROM canary WHERE crash = %s", number)

    def cut_off_worker(self, random):
        """Until its blocks run unreserved. The last thing to get through is a block's reserve, whose reply is lost."""
        proxy, worker = self._cluster.lenient_proxy, self._cluster.lenient_worker
        with worker.lock:
            with self._turns["lose_reply"]:
                proxy.refuse()
                proxy.lose_reply('"exclusive"').wait(1.5)
            proxy.drop_connections()
            has_landed = _logs_soon(worker, "Blocks are running unreserved")
            time.sleep(0.5)
            proxy.refuse(False)
            # Mostly it gets the time to send their costs, before another fault may kill it.
            if has_landed and random.random() < 0.8 and _logs_soon(worker, "The database answers again"):
                time.sleep(1)
        return has_landed

    def drop_connections(self, random):
        self._proxy(random).drop_connections()

    def silence_connections(self, random):
        """What was held back arrives late, unless the connections are cut first."""
        proxy = self._proxy(random)
        proxy.silence()
        time.sleep(random.choice([0.2, 0.5, 2.5]))
        if random.random() < 0.3:
            proxy.drop_connections()
        proxy.silence(False)

    def lose_reply(self, random):
        proxy = random.choice([self._cluster.worker_proxy] * 3 + [self._cluster.lenient_proxy])
        return proxy.lose_reply(random.choice(REQUESTS)).wait(1.5)

    def long_transaction(self, random):
        self._cluster.play(stories.long_transaction, random.uniform(0.3, 2.5))

    def hang_policy(self, random):
        return self._upset_policy("hang")

    def fail_policy(self, random):
        return self._upset_policy("raise")

    def _upset_policy(self, how):
        flag = self._cluster.folder / how
        flag.touch()
        for _ in range(6):  # a daemon asks every 5 s
            time.sleep(1)
            if has_landed := flag.stat().st_size > 0:
                break
        flag.unlink()
        return has_landed

    def _proxy(self, random):
        return random.choice([self._cluster.worker_proxy, *self._cluster.proxies])

    def _silence(self, on):
        for proxy in self._cluster.proxies:
            proxy.silence(on)


def _logs_soon(node, text):
    earlier = node.times_logged(text)
    for _ in range(40):
        time.sleep(0.2)
        if node.times_logged(text) > earlier:
            return True
    return False


def _is_pruning(node):
    return node.times_logged(pruner.BEGAN) > node.times_logged(pruner.ENDED)


def _kill(node):
    with node.lock:
        node.kill()
        node.start()


def _stop(node, seconds):
    with node.lock:
        _pause(node.process, seconds)


def _pause(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)
