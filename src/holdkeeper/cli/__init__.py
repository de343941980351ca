"""The command line: parse, call, print.

The entry points import the commands late, so that a signal during the slow imports can wait for its handler.
"""

from holdkeeper.cli.signals import defer_stop_signals


def main() -> None:
    defer_stop_signals()
    from holdkeeper.cli.commands import app, run_and_exit

    run_and_exit(app)


def cost_hold_expiry() -> None:
    defer_stop_signals()
    from holdkeeper.cli.commands import gateway_app, run_and_exit

    run_and_exit(gateway_app)
