"""A run's output while it runs: the tail, progress bars, colours, long lines and their order."""

import contextlib
import itertools
import json
import os
import random

import pytest

from ngnd.api.database import open_history
from ngnd.api.output import last_lines, left_out_bytes, whole_text
from ngnd.core.terminal_text import plain_text, spans
from ngnd.store.log_rows import save_log_record
from ngnd.supervisor.write_order import WriteOrder
from tests.support import wait_for
from tests.support.logs import RUN_ID, StoredLog
from tests.support.project import BIN
from tests.support.terminals import Running

WAIT = "until test -e {}; do sleep 0.05; done"


def start(project, script, extra=""):
    project.write("job.sh", script)
    project.write("tasks/job.yaml", f"schedule: '@manual'\ncommand: sh job.sh\n{extra}")
    project.start()
    project.ngn("trigger", "job")
    return wait_for(lambda: project.runs("job"), "the run")[0]["id"]


def follow(project, run_id, **options):
    argv = [BIN / "ngn", "--root", project.root, "logs", "-f", str(run_id)]
    return Running(argv, env=os.environ | {"TERM": "xterm"}, **options)


@pytest.mark.parametrize("seed", range(20))
def test_the_tail_stays_within_its_limit_and_a_follower_sees_each_line_or_a_gap(seed):
    rng = random.Random(seed)
    limit = rng.choice([400, 5000, 60_000])
    number, after, seen = 0, -1, []
    with contextlib.closing(StoredLog(limit)) as stored:
        for _ in range(40):
            count = rng.choice([1, 3, 40, 2000])
            lines = "".join(f"{n:020}\n" for n in range(number, number + count))
            stored.print(lines.encode(), rng, (500, 65_536))
            number += count
            stored.log.flush()
            kept = [row["value"] for row in stored.rows if row["stream"] == "stdout"]
            assert kept[-1].endswith(f"{number - 1:020}")
            size = sum(len(value) + 1 for value in kept)
            assert size <= limit
            assert size + left_out_bytes(stored.history, RUN_ID) == number * 21
            if rng.random() < 0.5:
                new = stored.history.logs(RUN_ID, after=after)
                after = new[-1]["seq"]
                seen += [line for row in new for line in row["value"].split("\n")]
        assert sum(bool(row["left_out"]) for row in stored.rows) == 1
        final = stored.rows
        for record in stored.records[rng.randrange(len(stored.records)) :]:  # to a new daemon
            save_log_record(stored.history.db, RUN_ID, record)
        assert stored.rows == final
    for one, following in itertools.pairwise(seen):
        assert "left out" in one + following or int(following) == int(one) + 1


def test_the_newest_lines_of_a_talkative_run_keep_coming_also_after_a_restart(project):
    run_id = start(
        project,
        f"""
        seq -f %090.0f 1 14000; {WAIT.format("one")}; echo first; {WAIT.format("two")}
        seq -f %090.0f 1 7000; echo second; {WAIT.format("three")}
        """,
    )
    with follow(project, run_id) as following:
        following.expect("14000")
        project.write("one", "")
        following.expect("first")
        project.kill()
        project.write("two", "")
        project.start()
        following.expect("second")
        assert project.runs("job")[0]["status"] == "running"
        project.write("three", "")
        assert following.finish() == 0
    rows = project.rows("SELECT * FROM logs ORDER BY seq")
    (left_out,) = [row["left_out"] for row in rows if row["left_out"]]
    kept = sum(len(row["value"]) + 1 for row in rows if row["stream"] == "stdout")
    assert kept <= 1 << 20
    assert kept + left_out == 21_000 * 91 + len("first\nsecond\n")


def test_a_progress_bar_is_one_line_that_updates(project):
    run_id = start(
        project,
        f"""
        for n in $(seq 500); do printf '\\r%d of 1000' $n; done; {WAIT.format("one")}
        for n in $(seq 501 1000); do printf '\\r%d of 1000' $n; done; {WAIT.format("two")}
        echo; echo done
        """,
    )
    with follow(project, run_id, columns=80) as terminal, follow(project, run_id) as pipe:
        wait_for(lambda: project.logs(run_id) == ["500 of 1000"], "half of the bar")
        terminal.expect("500 of 1000")
        project.write("one", "")
        wait_for(lambda: project.logs(run_id) == ["1000 of 1000"], "the whole bar")
        project.write("two", "")
        assert (terminal.finish(), pipe.finish()) == (0, 0)
    assert project.logs(run_id) == ["1000 of 1000", "done"]
    assert pipe.text.splitlines()[:2] == ["1000 of 1000", "done"]
    assert plain_text(terminal.text).splitlines()[:2] == ["1000 of 1000", "done"]


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("\x1b[1;31mERROR\x1b(B\x1b[m: locked", "ERROR: locked"),
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b]0;title\x07\x1b[?25l\x1b[2Ktext\x1b[?25h", "text"),
        ("1%\r2%\r\x1b[0m\r\nnext\r\n", "2%\nnext\n"),
        ("1%\x1b[1G2%", "2%"),
        ("wait |\b/\b-\bok", "wait ok"),
    ],
)
def test_text_is_what_a_terminal_would_be_left_showing(printed, shown):
    assert plain_text(printed) == shown


def test_colours_are_kept_beside_the_text_and_carry_over_lines():
    with contextlib.closing(StoredLog()) as stored:
        stored.stdout.feed(b"\x1b[1;31mone\ntwo\x1b[22;48;5;21m!\x1b[0m\nthree\n")
        one, two, three = stored.rows
    assert [row["value"] for row in (one, two, three)] == ["one", "two!", "three"]
    assert list(spans(one["styled"])) == [("one", ("bold", "red"))]
    assert list(spans(two["styled"])) == [("two", ("bold", "red")), ("!", ("red", "bg-blue"))]
    assert three["styled"] is None


@pytest.mark.parametrize("seed", range(5))
def test_a_long_line_is_read_back_as_it_was_printed(seed):
    rng = random.Random(seed)
    text = f"before\n{json.dumps(['é€'] * 9000, ensure_ascii=False)}\nafter\n"
    coloured = text.replace("€", "\x1b[38;2;1;2;3m€\x1b[0m") if seed % 2 else text
    with contextlib.closing(StoredLog()) as stored:
        stored.print(coloured.encode(), rng, (4096, 65_536), flush_chance=0.3)
        assert stored.finish() + "\n" == text
        assert "".join(whole_text(stored.history, RUN_ID)) == text


def test_the_commands_print_a_long_line_whole(project):
    line = json.dumps(list(range(13_000)))
    project.write("data", f"first\n{line}\n")
    run_id = start(project, "cat data")
    assert project.ngn("logs", "-f", run_id).stdout == f"first\n{line}\n"
    assert project.ngn("logs", run_id).stdout == f"first\n{line}\n"
    assert project.ngn("logs", run_id, "-n", 1).stdout == f"{line}\n"


@pytest.mark.parametrize("first", [0, 1])
def test_the_pipe_that_was_written_first_is_read_first(first):
    pipes = [os.pipe(), os.pipe()]
    order = WriteOrder(reader for reader, _ in pipes)
    written = [pipes[first], pipes[1 - first], pipes[first]]
    for _, writer in written:
        os.write(writer, b"x")
    assert order.sort([reader for reader, _ in pipes]) == [reader for reader, _ in written[:2]]
    order.close()
    for descriptor in (*pipes[0], *pipes[1]):
        os.close(descriptor)


def test_stdout_and_stderr_keep_their_order_and_status_quotes_the_end(project):
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@manual"
        command: [sh, -c, 'echo "warning: old" >&2; echo "ERROR: disk full"; exit 1']
        """,
    )
    project.start()
    for _ in range(5):
        run = project.trigger("job")
        assert project.logs(run["id"]) == ["warning: old", "ERROR: disk full"]
    with contextlib.closing(open_history(project.locations.history)) as history:
        quoted = last_lines(history, run)
    assert quoted == ["warning: old", "ERROR: disk full"]
    assert "\n".join(f"    > {line}" for line in quoted) in project.ngn("status").stdout
