"""ngn sql"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sqlite3
import sys
from collections.abc import Iterable, Sequence
from itertools import chain

from ngnd.cli import arguments
from ngnd.cli.history import Reader
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, clean, cut, one_line, remark
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.suggest import did_you_mean
from ngnd.store import console, schema
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

Rows = Iterable[Sequence[object]]

MAX_WIDTH = 60
WRITE_PATIENCE = 30  # seconds to wait for the scheduler's own write


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="one SQLite statement; quote it")
    parser.add_argument("--db", metavar="FILE", help="another database, such as a task's own")
    form = parser.add_mutually_exclusive_group()
    add_json_flag(form)
    form.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument(
        "--max-width",
        type=arguments.whole_number,
        metavar="N",
        help=f"cut the table's cells to this width ({MAX_WIDTH}); 0 cuts nothing",
    )
    parser.add_argument("--write", action="store_true", help="allow it to change the database")
    parser.set_defaults(more_help=_describe_tables)


def tables(db: sqlite3.Connection) -> dict[str, list[str]]:
    """Each table's columns."""
    found: dict[str, list[str]] = {}
    for table, column in db.execute(
        "SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c"
        " WHERE t.type = 'table' ORDER BY t.rowid, c.cid"
    ):
        found.setdefault(table, []).append(column)
    return found


def _describe_tables() -> str:
    from textwrap import fill

    with contextlib.closing(open_writable(MEMORY, 0, 0)) as db:
        schema.migrate(db, MEMORY)
        lines = [
            fill(
                ", ".join(columns), 79, initial_indent=f"  {table:<15}", subsequent_indent=" " * 17
            )
            for table, columns in tables(db).items()
            if not table.startswith(("_", "sqlite_"))
        ]
    return "\n".join(["tables (times are Unix milliseconds; see man ngn-history):", *lines])


def run(args: argparse.Namespace) -> int:
    if args.max_width is not None and (args.json or args.csv):
        remark("--max-width is for the table; JSON and CSV hold whole values")
    # Python would not hear a Ctrl-C until SQLite returned, which may be never.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.closing(_open(args)) as db:
        db.text_factory = lambda raw: raw.decode(errors="backslashreplace")
        try:
            remark(_execute(db, args))
        except sqlite3.Error as error:
            raise RefusedError(_explain(db, error, writing=args.write)) from None
    return 0


def _open(args: argparse.Namespace) -> sqlite3.Connection:
    if args.db is None:
        reader = Reader(args.root)
        path, db = reader.path, reader.db
    elif os.path.isfile(path := os.path.abspath(args.db.removeprefix("file:"))):
        db = open_readonly(path)
    else:
        raise RefusedError(f"there is no database at {path}")
    if args.write:
        db.close()
        return open_writable(path, 0o600, WRITE_PATIENCE)
    console.only_read(db)
    return db


def _execute(db: sqlite3.Connection, args: argparse.Namespace) -> str:
    """Print the statement's rows, and return a count of what it did."""
    cursor = db.execute(args.query)
    if cursor.description is None:
        if args.json:
            print("[]")
        return f"{words.count(cursor.rowcount, 'row')} changed" if cursor.rowcount >= 0 else "done"
    columns = [column[0] for column in cursor.description]
    if args.json:
        number = _print_json(columns, cursor)
    elif args.csv:
        number = _print_csv(columns, cursor)
    else:
        widest = MAX_WIDTH if args.max_width is None else args.max_width
        number = _print_table(columns, cursor.fetchall(), widest or sys.maxsize)
    return words.count(number, "row")


def _explain(db: sqlite3.Connection, error: sqlite3.Error, *, writing: bool) -> str:
    if console.tried_to_write(error) and not writing:
        return "the query would change something, and sql is read-only without --write"
    fault, _, name = str(error).partition(": ")
    if fault == "no such table":
        return f"{error}{did_you_mean(name, tables(db))}"
    if fault == "no such column":
        return f"{error}{did_you_mean(name.rpartition('.')[2], chain(*tables(db).values()))}"
    return str(error)


def _plain(value: object) -> object:
    """A value that text can carry: a blob in hex, and infinity as SQLite spells it."""
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float) and math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return value


def _print_json(columns: Sequence[str], rows: Rows) -> int:
    names: list[str] = []
    for name in columns:  # a join may give two columns one name
        while name in names:
            name += "_"
        names.append(name)
    number = 0
    for number, row in enumerate(rows, 1):
        record = json.dumps(dict(zip(names, map(_plain, row), strict=True)))
        sys.stdout.write(("[" if number == 1 else ",\n ") + record)
    print("]" if number else "[]")
    return number


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return _plain(value)
    formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith("\t")
    return "'" * formula + "\r\n".join(map(clean, value.split("\r\n")))


def _print_csv(columns: Sequence[str], rows: Rows) -> int:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    number = 0
    for row in rows:
        writer.writerow(map(_csv_cell, row))
        number += 1
    return number


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[object]], widest: int) -> int:
    def cell(value: object) -> str | tuple[str, str]:
        if value is None:
            return "NULL", "dim"
        if isinstance(value, int | float):  # a number that is cut is another number
            return str(value)
        return cut(one_line(str(_plain(value))[: 4 * widest]), widest)

    numbers = [
        index
        for index in range(len(columns))
        if not any(isinstance(row[index], str | bytes) for row in rows)
    ]
    if rows:
        print_table(columns, [[*map(cell, row)] for row in rows], right=numbers)
    return len(rows)
