"""Runs the ledger through seeded faults, and audits what it did."""

import argparse
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from chaos.auditor import PROMISES
from chaos.breaks import BREAKS
from chaos.cluster import BULK_LOAD, FULL_LOAD, LIGHT_LOAD
from chaos.run import CALM_SECONDS, audit_again, run, run_broken


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--minutes", type=float, help="run at least this long (default: 2, if there is no minimum)")
    parser.add_argument("--faults", type=int, default=0, help="run until this many faults have landed")
    parser.add_argument("--calls", type=int, default=0, help="run until this many calls are made")
    parser.add_argument("--calm", type=float, default=CALM_SECONDS, help="the least seconds between two storms")
    parser.add_argument("--light", action="store_true", help="a few unhurried callers")
    parser.add_argument("--bulk", action="store_true", help="add workers that make plain calls in large batches")
    parser.add_argument("--break", dest="broken", choices=BREAKS, help="break the product; the audit should fail")
    parser.add_argument("--folder", type=Path, help="keep the run's files in a new folder under this one")
    parser.add_argument("--audit", type=Path, metavar="FOLDER", help="only audit the files of an earlier run again")
    return parser.parse_args(arguments)


def show(title, counts):
    print(f"\n{title}: {counts.total():,}")
    for name, count in counts.most_common():
        print(f"{count:12,}  {name}")


def show_report(report):
    findings = report.findings
    show("Faults", report.faults.counts)
    print(f"Crashes that lost unflushed WAL: {report.faults.crashes_that_lost_wal}")
    show("Calls", findings.calls)
    show("Calls by way", findings.ways)
    show("Calls by outcome", findings.outcomes)
    show("Events", findings.events)
    print(f"\nAudited {findings.holds:,} holds and {findings.records:,} records, from {report.seconds:.0f} s of work.")
    show_violations(findings)


def show_violations(findings):
    for promise, count in sorted(findings.violations.items()):
        print(f"\nVIOLATED [{promise}] {PROMISES[promise]} ({count:,} times)")
        for example in findings.examples[promise]:
            print(f"    {example}")


def main(arguments=None):
    options = parse(arguments)
    if options.audit:
        findings = audit_again(options.audit)
        print(f"Audited {findings.holds:,} holds and {findings.records:,} records.")
        show_violations(findings)
        return 1 if findings.violations else 0
    folder = Path(tempfile.mkdtemp(prefix="holdkeeper-chaos-", dir=options.folder))
    load = (LIGHT_LOAD if options.light else FULL_LOAD) + (BULK_LOAD if options.bulk else [])
    print(
        f"Seed {options.seed}. Its database, journals and logs are in {folder}, and stay there after a failure.",
        flush=True,
    )
    if options.broken:
        report = run_broken(folder, options.seed, load, options.broken)
    else:
        default_minutes = 0 if options.faults or options.calls else 2
        minutes = default_minutes if options.minutes is None else options.minutes
        report = run(
            folder, options.seed, load, minutes=minutes, faults=options.faults, calls=options.calls, calm=options.calm
        )
    show_report(report)
    if options.broken and not report.findings.violations[BREAKS[options.broken].promise]:
        print(f"\nThe break {options.broken} was NOT CAUGHT with seed {options.seed}, or no longer applies.")
        return 3
    if report.findings.violations:
        print(f"\nFAILED with seed {options.seed}.")
        return 1
    if report.gaps:
        print(f"\nFAILED with seed {options.seed}: the run proves too little, with no {', no '.join(report.gaps)}.")
        return 1
    if not options.folder:
        shutil.rmtree(folder)
    print(f"\nNo violation with seed {options.seed}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
