import os
import random
import re
import signal
import subprocess
import sys

import pytest

from ngnd import __version__
from ngnd.cli import main, parsers, terminal
from tests.support.project import BIN

HOSTILE = "a\x1b]0;title\x07b\x9b2Jc\rd\u202ee"


def ngn(*args, **options):
    return subprocess.run([BIN / "ngn", *args], capture_output=True, text=True, **options)


@pytest.mark.parametrize("name", parsers.COMMANDS)
def test_every_command_has_help_and_takes_root(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main([name, "--help"])
    assert "--root DIR" in capsys.readouterr().out


def test_version():
    assert ngn("--version").stdout == f"ngn {__version__}\n"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([], "COMMAND"),
        (["stauts"], "did you mean status?"),
        (["disable", "backup"], "ngn pause TASK"),
        (["runs", "--limt", "3"], "did you mean --limit?"),
        (["runs", "--limit", "-1"], "not a whole number"),
        (["runs", "--since", "5"], "write 5s or 5m"),
        (["runs", "--status", "broken"], "failure"),
        (["run", "backup"], "to run one task now: ngn trigger backup"),
        (["pause"], "TASK --all"),
        (["pause", "job", "--all"], "not allowed with"),
        (["next", "job", "--timezone", "UTC"], "goes with --cron"),
        (["next", "--cron", "@daily", "--after", "soon"], "not a time"),
        (["sql", "SELECT 1", "--json", "--csv"], "not allowed with"),
    ],
)
def test_misuse_exits_2(args, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main.main(args))
    out, err = capsys.readouterr()
    assert said in err
    assert not out


def test_root_goes_before_or_after_the_command_or_is_found_here(project, add_run):
    add_run("job")
    assert "job" in ngn("--root", project.root, "runs").stdout
    assert "job" in ngn("runs", f"--root={project.root}").stdout
    assert "job" in ngn("runs", cwd=project.root).stdout


def test_another_users_project_is_named_in_place_of_the_service(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("os.geteuid", lambda: os.stat("ngn.yaml").st_uid + 1)
    monkeypatch.setattr("ngnd.cli.context.history_path", lambda _: f"{project.root}/none")
    assert main.main(["logs", "job"]) == 1
    assert "run ngn as that user" in capsys.readouterr().err


def test_a_closed_pipe_is_quiet(project, add_run):
    run = add_run(output=["x" * 1000] * 200)
    for args in (["logs", run], ["runs"], ["sql", "SELECT * FROM logs", "--csv"], ["--help"]):
        reading, writing = os.pipe()
        os.close(reading)
        done = project.ngn(*args, capture_output=False, stdout=writing, stderr=subprocess.PIPE)
        os.close(writing)
        assert (done.returncode, done.stderr) == (main.EXIT_PIPE_CLOSED, "")


def test_a_full_disk_or_bytes_that_are_not_text_get_one_line(project, add_run):
    add_run()
    with open("/dev/full", "w") as full:
        done = project.ngn("runs", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, "ngn: No space left on device\n")
    assert project.ngn("runs", "\udcff").stderr == "ngn: an argument is not valid UTF-8\n"


def test_ctrl_c_is_quiet(launch, add_run):
    add_run(output=["so far"])
    following = launch("logs", "job", "-f")
    following.expect("succeeded")
    following.process.send_signal(signal.SIGINT)
    assert following.finish() == main.EXIT_INTERRUPTED
    assert "Traceback" not in following.text


def test_colour_is_for_terminals_and_never_with_no_color(project, launch, add_run):
    add_run()
    plain, coloured = launch("runs", columns=80, NO_COLOR="1"), launch("runs", columns=80)
    assert plain.finish() == coloured.finish() == 0
    assert "\x1b[32msuccess" in coloured.text
    assert "\x1b" not in plain.text + project.ngn("runs").stdout


def test_nothing_from_a_job_reaches_the_terminal_raw(launch, db, add_run, seems_live):
    text = {"detail": HOSTILE, "result": HOSTILE, "host": HOSTILE, "output": [HOSTILE]}
    run = add_run(HOSTILE, "failure", reason="throw", **text)
    db.execute("UPDATE tasks SET failures_in_row = 1, description = key, file = key")
    db.execute("INSERT INTO problems (file, message) VALUES (?1, ?1)", [HOSTILE])
    db.execute("INSERT INTO pauses VALUES (?1, 0, NULL, ?1)", [HOSTILE])
    query = "SELECT * FROM task_runs"
    commands = [["status"], ["list"], ["runs"], ["runs", "--json"], ["show", run], ["logs", run]]
    commands += [
        ["explain", HOSTILE],
        ["sql", query],
        ["sql", query, "--csv"],
        ["runs", HOSTILE * 2],
    ]
    for shown in [launch(*args, columns=200, NO_COLOR="1") for args in commands]:
        shown.finish()
        assert "]0;title" in shown.text
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", shown.text), shown.text


def test_tables_fit_80_columns_with_wide_characters(project, launch, add_run, seems_live):
    add_run("夜間のバックアップ/" * 4, "failure", reason="throw", detail="接続できません " * 20)
    add_run("cafe\u0301")
    for command, column in (("runs", "STATUS"), ("list", "LAST")):
        shown = launch(command, columns=80, NO_COLOR="1")
        shown.finish()
        lines = shown.text.splitlines()
        assert max(map(terminal.width, lines)) <= 80
        starts = {terminal.width(re.split(f"{column}|success|failure", line)[0]) for line in lines}
        assert len(starts) == 1
    assert "夜間のバックアップ/" * 4 in project.ngn("list").stdout


def test_cut_text_fits_and_loses_nothing_that_would():
    chance = random.Random(1)
    for _ in range(2000):
        text = "".join(chance.choices(["a", " ", "語", "e\u0301", "🙂"], k=chance.randint(0, 12)))
        cells = chance.randint(1, 20)
        kept = terminal.cut(text, cells)
        assert terminal.width(kept) <= cells
        assert kept == text if terminal.width(text) <= cells else text.startswith(kept[:-1])


@pytest.mark.parametrize("args", ["status", "runs", "show 1", "logs 1", "list", "sql SELECT(1)"])
def test_readers_import_nothing_heavy(project, add_run, seems_live, args):
    add_run()
    done = project.ngn(*args.split(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.M))
    assert "ngnd.api.history" in imported
    assert not imported & {"yaml", "dataclasses", "asyncio", "croniter", "psutil", "pydbus"}
