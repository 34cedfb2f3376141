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

from ngnd.api import user_sql
from ngnd.api.database import empty_history
from ngnd.cli import arguments
from ngnd.cli.context import CommandContext
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, cut, escape_controls, one_line, print_stderr
from ngnd.core import words
from ngnd.core.problem import RefusedError

Rows = Iterable[Sequence[object]]

DEFAULT_CELL_WIDTH = 60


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
        help=f"cut cells to this width, or not at all if 0 (default: {DEFAULT_CELL_WIDTH})",
    )
    parser.add_argument(
        "--write", action="store_true", help="allow the statement to change the database"
    )
    parser.set_defaults(more_help=_describe_tables)


def _describe_tables() -> str:
    from textwrap import fill

    with contextlib.closing(empty_history()) as history:
        lines = [
            fill(
                ", ".join(columns), 79, initial_indent=f"  {table:<15}", subsequent_indent=" " * 17
            )
            for table, columns in user_sql.table_columns(history.db).items()
            if not table.startswith("_")
        ]
    return "\n".join(["tables (times are Unix milliseconds; see ngn help history):", *lines])


def run(args: argparse.Namespace) -> int:
    if args.max_width is not None and (args.json or args.csv):
        print_stderr("--max-width is for the table; JSON and CSV hold whole values")
    # Python would not hear a Ctrl-C until SQLite returned, which may be never.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.closing(user_sql.connect(_database_path(args), write=args.write)) as db:
        try:
            print_stderr(_execute(db, args))
        except sqlite3.Error as error:
            if user_sql.tried_to_write(error) and not args.write:
                message = "the query would change something, and sql is read-only without --write"
                raise RefusedError(message) from None
            raise RefusedError(user_sql.describe_error(db, error)) from None
    return 0


def _database_path(args: argparse.Namespace) -> str:
    if args.db is None:
        context = CommandContext(args.root)
        context.refuse_delegate()
        context.history.close()  # opening it refuses a history that is missing or unreadable
        return context.history_path
    path: str = os.path.abspath(args.db.removeprefix("file:"))
    if not os.path.isfile(path):
        raise RefusedError(f"there is no database at {path}")
    return path


def _execute(db: sqlite3.Connection, args: argparse.Namespace) -> str:
    """Print the statement's rows, and return a count of what it did."""
    cursor = db.execute(args.query)
    if cursor.description is None:
        if args.json:
            print("[]")
        return f"{words.count(cursor.rowcount, 'row')} changed" if cursor.rowcount >= 0 else "done"
    columns = [column[0] for column in cursor.description]
    if args.json:
        row_count = _print_json(columns, cursor)
    elif args.csv:
        row_count = _print_csv(columns, cursor)
    else:
        max_width = DEFAULT_CELL_WIDTH if args.max_width is None else args.max_width
        row_count = _print_table(columns, cursor.fetchall(), max_width or sys.maxsize)
    return words.count(row_count, "row")


def _printable_value(value: object) -> object:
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
    row_count = 0
    for row_count, row in enumerate(rows, 1):
        record = json.dumps(dict(zip(names, map(_printable_value, row), strict=True)))
        sys.stdout.write(("[" if row_count == 1 else ",\n ") + record)
    print("]" if row_count else "[]")
    return row_count


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return _printable_value(value)
    formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith("\t")
    text = "\r\n".join(map(escape_controls, value.split("\r\n")))
    return f"'{text}" if formula else text  # so that a spreadsheet does not evaluate it


def _print_csv(columns: Sequence[str], rows: Rows) -> int:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    row_count = 0
    for row in rows:
        writer.writerow(map(_csv_cell, row))
        row_count += 1
    return row_count


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[object]], max_width: int) -> int:
    def cell(value: object) -> str | tuple[str, str]:
        if value is None:
            return "NULL", "dim"
        if isinstance(value, int | float):  # a number that is cut is another number
            return str(value)
        return cut(one_line(str(_printable_value(value))[: 4 * max_width]), max_width)

    numbers = [
        index
        for index in range(len(columns))
        if not any(isinstance(row[index], str | bytes) for row in rows)
    ]
    if rows:
        print_table(columns, [[cell(value) for value in row] for row in rows], right=numbers)
    return len(rows)
