"""Prints its figures as Markdown tables."""

import argparse
import math
from pathlib import Path

from bench import credit, http, limits, llm, prune, reports, scale, speed, upgrade
from bench.chart import chart


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    line(*cells)
    print("|---" * len(cells) + "|")


def judged(figure, is_met):
    return figure if is_met else f"**{figure} (missed)**"


def rate_and_times(timing):
    return f"{timing.per_second:,.0f}", f"{timing.p50_ms:.2f} / {timing.p99_ms:.2f}"


def report_speed(options):
    heading(
        "Work",
        "Disk",
        "Ratio",
        "Target",
        "A second",
        "p50 / p99 ms",
        "Connections",
        "Baseline a second",
        "Its p50 / p99 ms",
    )
    rows = []
    for row in speed.measure(options.rounds, options.seconds, options.only):
        rows.append(row)
        # Rounded down, so that a near miss does not read as its target.
        ratio = judged(f"{math.floor(row.ratio * 100) / 100:.2f}x", row.ratio >= (row.target or 0))
        line(
            row.work,
            row.disk,
            ratio,
            f"{row.target:.2g}x" if row.target else "",
            *rate_and_times(row.product),
            row.connections,
            *rate_and_times(row.baseline),
        )
    if options.chart:
        options.chart.write_text(chart(rows))


def report_http(options):
    by_key, empty, health = http.measure(options.rounds, options.seconds)
    heading(f"{http.CALLERS} HTTP callers", "Requests a second", "p50 / p99 ms", "Of FastAPI's", "Of `/healthz`")
    for key, timing in by_key.items():
        ratio, own_ratio = (timing.per_second / other.per_second for other in (empty, health))
        line(key, *rate_and_times(timing), judged(f"{ratio:.0%}", ratio >= http.TARGET), f"{own_ratio:.0%}")
    line("An empty FastAPI route", *rate_and_times(empty), "", "")
    line("The server's `/healthz`", *rate_and_times(health), "", "")


def report_scale(options):
    heading("Closed holds", "Reserve", "Settle", "Tick", "Pairs a second while filling", "Longest wait for a seal")
    for size, (rate, wait), calls in scale.history([options.size * 4, options.size * 40], options.rounds):
        ratios = [full.p50_ms / empty.p50_ms for full, empty in calls.values()]
        line(f"{size:,}", *(judged(f"{ratio:.2f}x", ratio <= 1.3) for ratio in ratios), f"{rate:,.0f}", f"{wait:.1f} s")

    heading("Lapsed holds", "Draining", "Daemon's memory", "Records", "`audit verify`", "Its memory")
    for size, drained, records, verified in scale.draining([options.size, options.size * 10]):
        times, memory = zip(
            *((f"{seconds:.1f} s", judged(f"{mb:.0f} MB", mb < 150)) for seconds, mb in (drained, verified)),
            strict=True,
        )
        line(f"{size:,}", times[0], memory[0], f"{records:,}", times[1], memory[1])

    rate = scale.policy_rate(options.size // 5)
    print("\nHolds a second through a trivial policy:", judged(f"{rate:,.0f}", rate >= 1000))


def report_upgrade(options):
    heading("Holds", "`migrate`", "Longest wait of a reserve and settle", "Pairs beside it, none failed")
    seconds, longest, pairs = upgrade.measure(options.size * 20)
    line(f"{options.size * 20:,}", f"{seconds:.1f} s", f"{longest:.1f} s", f"{pairs:,}")


def report_limits(options):
    with limits.company(options.size * 2) as url:
        heading(f"With {options.size * 2:,} followers", "Takes", "Slowest reserve and settle beside it")
        for change, seconds, slowest in limits.delays(url):
            line(change, f"{seconds:.2f} s", judged(f"{slowest:.2f} s", slowest <= 0.5))
        heading("A refused client", "Refusals a second", "Their events", "A neighbour's median time, over that alone")
        for where, rate, events, ratio in limits.beside_refusals(url, options.rounds, options.seconds):
            line(where, f"{rate:,.0f}", events, f"{ratio:.2f}x")


def report_credit(options):
    heading("A prepaid budget with", "Reserve and settle, p50 ms", "Over that with one grant")
    for grants, p50_ms, ratio in credit.beside_grants(options.rounds, options.seconds):
        line(grants, f"{p50_ms:.2f}", judged(f"{ratio:.2f}x", ratio <= 1.15))
    heading("An allowance after five idle years", "`balance`", "The first reserve")
    for allowance, *seconds in credit.catching_up():
        line(allowance, *(f"{each:.3f} s" for each in seconds))


def report_reports(options):
    for size in (options.size * 4, options.size * 40):
        with reports.loaded(size) as url:
            heading(f"Beside {size:,} charges", "Rows read", "ms")
            for name, rows, seconds in reports.reads(url, options.rounds):
                line(name, f"{rows:,}", f"{seconds * 1000:,.0f}")
            heading("Export", "Lines", "Takes", "Memory")
            for name, command in reports.EXPORTS.items():
                lines, seconds, mb = reports.export(url, command)
                line(name, f"{lines:,}", f"{seconds:.1f} s", judged(f"{mb:.0f} MB", mb < 150))


def report_llm(options):
    heading("Through OpenAI's SDK", "Unmetered, ms", "Metered, ms", "Ratio")
    for name, plain, metered in llm.streams(options.rounds):
        line(name, f"{plain * 1000:,.1f}", f"{metered * 1000:,.1f}", f"{metered / plain:.2f}x")
    heading("Chunks in the stream", "Metering each, µs", "Over that in the shortest")
    costs = llm.per_chunk(options.rounds)
    for length, seconds in costs:
        ratio = seconds / costs[0][1]
        line(f"{length:,}", f"{seconds * 1e6:.1f}", judged(f"{ratio:.2f}x", ratio <= 1.15))


def report_prune(options):
    heading(
        "Holds",
        "Budgets",
        "`prune`",
        "For 1,000 holds",
        "Its memory",
        "Archives",
        "Traffic beside it",
        "`audit verify` before / after",
        "`check` before / after",
    )
    for size in options.holds or (options.size * 4, options.size * 40):
        found = prune.measure(size, options.seconds)
        line(
            f"{size:,}",
            f"{found.budgets:,}",
            f"{found.seconds:.1f} s",
            f"{found.seconds / size * 1000:.2f} s",
            judged(f"{found.memory_mb:.0f} MB", found.memory_mb < 150),
            f"{found.archive_mb:,.0f} MB",
            judged(f"{found.traffic_ratio:.2f}x", found.traffic_ratio >= 0.5),
            *(
                " / ".join("not run" if seconds is None else f"{seconds:.1f} s" for seconds in both)
                for both in (found.verify_seconds, found.check_seconds)
            ),
        )


PARTS = {
    "speed": report_speed,
    "http": report_http,
    "scale": report_scale,
    "limits": report_limits,
    "credit": report_credit,
    "reports": report_reports,
    "upgrade": report_upgrade,
    "llm": report_llm,
    "prune": report_prune,
}

parser = argparse.ArgumentParser("make bench ARGS=")
parser.add_argument("part", nargs="?", choices=PARTS, help="default: speed, and then http unless there is --only")
parser.add_argument("--rounds", type=int, default=5, help="turns of each side; the median counts")
parser.add_argument("--seconds", type=float, default=2, help="the length of a turn")
parser.add_argument("--only", default="", metavar="PATTERN", help="measure the rows whose 'DISK: WORK' has this")
parser.add_argument("--size", type=int, default=50_000, help="the smaller backlog to drain; all sizes follow from it")
parser.add_argument("--holds", type=int, nargs="+", help="the sizes to prune, instead of those that follow from --size")
parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
options = parser.parse_args()
PARTS[options.part or "speed"](options)
if not options.part and not options.only:
    report_http(options)
