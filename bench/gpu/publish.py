"""Writes the results page and its plot from --report files. Later files override earlier ones."""

from __future__ import annotations

import argparse
from pathlib import Path

import tables
from report import Report

PAGE, PLOT = "benchmark-results.md", "benchmark-results.svg"
OPENING = f"""# Benchmark results

Written by `pytest bench/gpu --publish docs`. [Benchmarks](benchmarks.md) has the workloads and the
method in full. The limits are the device budget, then the host budget.

![Times against the floor, the peers and static placement]({PLOT})
"""


def publish(folder: Path, reports: list[Report]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAGE).write_text("\n".join([OPENING, *tables.results(reports), ""]), "utf-8")
    import plot  # only now: measuring needs no matplotlib

    plot.draw(reports, folder / PLOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("reports", type=Path, nargs="+", metavar="REPORT")
    options = parser.parse_args()
    reports = []
    for path in options.reports:
        try:
            reports.append(Report.load(path))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path}: {error}")
    publish(options.folder, reports)


if __name__ == "__main__":
    main()
