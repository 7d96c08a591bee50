"""Time kernax and its peers, each in its own process, and print Markdown tables."""

import argparse

from benchmarks import after_fit, frontier, probes, scale, tuning
from benchmarks.cases import CASES
from benchmarks.data import is_available
from benchmarks.race import race_all

PROBES = probes.PROBES | tuning.PROBES | scale.PROBES | frontier.PROBES | after_fit.PROBES


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join([*CASES, *PROBES])}")
    parser.add_argument("--data", help="the data folder; without one, the sets that OpenML has are fetched")
    parser.add_argument("--one-peer", action="store_true", help="only the usual winner on large cases")
    arguments = parser.parse_args()
    names = arguments.names or [*CASES, *PROBES]
    if unknown := [name for name in names if name not in CASES | PROBES]:
        parser.error(f"there is no case named {unknown[0]!r}; --help lists them")

    cases = [name for name in names if name in CASES]
    if missing := [name for name in cases if not is_available(CASES[name].data, arguments.data)]:
        print(f"No data for {', '.join(missing)}. See docs/benchmarks.md for the folder's layout.\n")
    if present := [name for name in cases if name not in missing]:
        race_all(present, arguments.data, arguments.one_peer)
    for name in names:
        if name in PROBES:
            PROBES[name](arguments.data)


if __name__ == "__main__":
    main()
