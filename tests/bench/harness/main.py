"""Measure ngnd beside its peers. Exits 1 if a row breaks or misses a `must`.

Peers run in the same guest as ngnd, but never at the same moment, and ngnd has its default
settings. `better` is how many times better than the peer ngnd is. Use a quiet machine.
"""

import argparse
import ast
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.guest.figures import Figure, Goal
from tests.bench.guest.machine import HOME
from tests.bench.guest.rows import ROWS
from tests.bench.harness import plot, table
from tests.support import testbed
from tests.support.images import CHECKOUT

BENCH = CHECKOUT / "tests/bench"
# These need no guest, and print their own tables.
SCRIPTS = {path.stem: path for path in sorted(BENCH.glob("*.py"))}
PACKAGES = {
    "postgres": ("postgresql", "python3-psycopg"),
    "warm": ("python3-django", "python3-requests", "ca-certificates", "openssl", "curl"),
}

PREPARE = f"""
# Nothing reads the console, and PID 1 would block once it had filled it.
[ "$(stat -Lc %t:%T /dev/console)" = 1:3 ] || mount --bind /dev/null /dev/console
# The rows run on a copy of Python: sharing its pages with ngnd would lower ngnd's PSS.
cp --remove-destination "$(realpath /usr/bin/python3)" {HOME}/python
systemctl stop '*.timer' 'cron*' 'postgresql*'
"""
DESCRIBE = """
echo "$(nproc) x$(grep -m1 '^model name' /proc/cpuinfo | cut -d: -f2), Linux $(uname -r),"
echo "$(systemctl --version | head -1), $(python3 -V),"
echo "APScheduler $(dpkg-query -W -f '${Version}' python3-apscheduler),"
echo "load $(cut -d' ' -f1 /proc/loadavg)"
"""


def arguments():
    parser = argparse.ArgumentParser("tests/bench/run", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="all, if none is named")
    add("--list", action="store_true", help="say what each row measures")
    add("--host", metavar="NAME", help="use this box, wiping its tasks, and leave it up")
    add("--suite", default="bookworm", help="the Debian release of a new box")
    add("--length", type=float, default=1, metavar="N", help="take N times as many samples")
    add("--breakdown", action="store_true", help="show CPU time by process")
    add("--json", type=Path, metavar="FILE", help="keep the figures and their samples")
    add("--plot", type=Path, metavar="FILE", help="draw the start delays, as SVG")
    args = parser.parse_intermixed_args()
    args.rows = args.rows or [*ROWS, *SCRIPTS]
    if unknown := [row for row in args.rows if row not in ROWS | SCRIPTS]:
        parser.error(f"there is no row {unknown[0]}; --list names them")
    if args.plot and not plot.PANELS.keys() & args.rows:
        parser.error(f"--plot needs one of the rows {', '.join(plot.PANELS)}")
    return args


@contextlib.contextmanager
def guest(args):
    """A box with the work tree's ngnd, the peers and the rows."""
    if why := testbed.obstacle():
        sys.exit(why)
    box = testbed.Box(args.host or f"bench-{os.getpid()}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            if box.folder.exists():
                box.push()
            else:
                deb = subprocess.check_output([CHECKOUT / "packaging/build-deb", folder], text=True)
                box.up(args.suite, [deb.strip()])
            stamp = Path(folder, "stamp")
            compiler = ["gcc", "-O2", "-static", "-o", stamp, BENCH / "guest/stamp.c"]
            subprocess.run(compiler, check=True)
            box.put(stamp, str(HOME))
        box.put(BENCH / "guest", str(HOME))
        wanted = ["python3-apscheduler", *(p for row in args.rows for p in PACKAGES.get(row, ()))]
        if box.run(f"dpkg -s {' '.join(wanted)}").returncode:
            box.apt(wanted)
        box.sh(PREPARE)
        yield box
    finally:
        if not args.host:
            box.down()


def measure(box, row, args):
    script = f"cd {HOME} && BENCH_LENGTH={args.length} ./python -m guest.rows {row}"
    done = box.run(script, timeout=900 * max(1, args.length))
    figures = []
    for fields in map(json.loads, done.stdout.splitlines()):
        goals = {name: Goal(**fields[name]) for name in ("must", "aim") if fields[name]}
        figures.append(figure := Figure(**fields | goals))
        details = table.breakdown(figure) if args.breakdown else ()
        print(table.line(figure), *details, sep="\n", flush=True)
    result = {"figures": [dataclasses.asdict(each) | {"ratio": each.ratio} for each in figures]}
    if done.returncode:
        print(f"{row}: BROKEN: {done.stderr.strip()}", flush=True)
        return result | {"ok": False, "error": done.stderr}
    return result | {"ok": all(each.meets(each.must) for each in figures if each.must)}


def run_script(row):
    print(f"\n{row}: {summary(row)}", flush=True)
    argv = [sys.executable, "-m", f"tests.bench.{row}"]
    done = subprocess.run(argv, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end=f"{row}: BROKEN\n" if done.returncode else "", flush=True)
    return {"ok": done.returncode == 0, "text": done.stdout}


def summary(row):
    if row in ROWS:
        return ROWS[row].__doc__
    return ast.get_docstring(ast.parse(SCRIPTS[row].read_text())).splitlines()[0]


def keep(report, args):
    if args.json:
        args.json.write_text(json.dumps(report) + "\n")
    drawn = {row: report["rows"].get(row, {}).get("figures") for row in plot.PANELS}
    samples = {row: figures[0]["samples"] for row, figures in drawn.items() if figures}
    if args.plot and samples:
        args.plot.write_text(plot.svg(samples))


def main():
    args = arguments()
    if args.list:
        print(*(f"{row:<17}{summary(row)}" for row in args.rows), sep="\n")
        return 0
    results = {}
    report = {"rows": results}
    try:
        if inside := [row for row in args.rows if row in ROWS]:
            with guest(args) as box:
                report["machine"] = " ".join(box.sh(DESCRIBE).split())
                print(report["machine"], table.HEADING, sep="\n\n", flush=True)
                for row in inside:
                    results[row] = measure(box, row, args)
        for row in args.rows:
            if row not in ROWS:
                results[row] = run_script(row)
    finally:
        keep(report, args)
    if failed := [row for row, result in results.items() if not result["ok"]]:
        return f"\nbroken, or short of a must: {', '.join(failed)}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
