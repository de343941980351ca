"""A worker for the demo: it streams, pays for its progress, and settles when its input closes."""

import sys

from holdkeeper import Ledger

if __name__ == "__main__":
    reference, cost_so_far, whole_cost = sys.argv[1:]
    with Ledger() as ledger, ledger.hold("acme", "5", ttl=2, reference=reference) as hold:
        hold.progress(cost_so_far)
        print("streaming", flush=True)
        sys.stdin.read()
        hold.settle(whole_cost)
