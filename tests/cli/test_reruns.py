"""Parameters, re-runs, backfills and chains, through `ngn` and a real scheduler."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta

import pytest

from tests.support import wait_for

NIGHTLY = """
    schedule: "30 2 * * *"
    timezone: Europe/Berlin
    params:
      DB: {default: shop, pattern: "[a-z_]+"}
    command: echo "$NGN_DATE $NGN_TIME $NGN_SCHEDULED_FOR $DB" | tee -a notes; test ! -e broken
"""
CHAIN = """
    - {key: dump, schedule: "@manual", params: {DB: shop}, command: echo dumped}
    - {key: upload, after: dump, params: {DB: none}, command: 'echo "up $DB $NGN_DATE"'}
    - {key: verify, after: upload, command: test ! -e broken}
    - {key: prune, after: verify, command: echo pruned}
"""


def notes(project):
    path = project.root / "notes"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def test_parameters_arrive_exactly_and_execute_nothing(project, report):
    value = """it's "é" $(touch hacked) `touch hacked`; $HOME \\n = *\n 日本 """
    project.write(
        "tasks/shell.yaml",
        """
        schedule: "@manual"
        params: {TEXT: {required: true}, OTHER: kept}
        command: printf '%s|%s' "$TEXT" "$OTHER" > got
        """,
    )
    project.write(
        "tasks/code.py",
        """
        ngn = {"schedule": "@manual", "params": {"TEXT": ""}}
        def task(ctx):
            return [ctx.params, ctx.env["TEXT"], ctx.run.scheduled_at]
        """,
    )
    project.start()
    row = report("trigger", "shell", "-p", f"TEXT={value}", "--wait")
    assert (project.root / "got").read_text() == f"{value}|kept"
    assert json.loads(row["params"]) == {"TEXT": value, "OTHER": "kept"}
    row = report("trigger", "code", "-p", f"TEXT={value}", "--for", "2020-01-01", "--wait")
    assert json.loads(row["result"]) == [{"TEXT": value}, value, 1_577_836_800_000]
    assert not (project.root / "hacked").exists()


def test_bad_input_is_refused_before_anything_runs(project):
    project.write("tasks/job.yaml", NIGHTLY)
    project.write("tasks/chain.yaml", CHAIN)
    project.start()
    span = ["--from", "2026-01-01", "--to", "2026-01-02"]
    for args, message in [
        (["trigger", "job", "-p", "db=x"], "no parameter db; did you mean DB?"),
        (["trigger", "job", "-p", "DB=a;b"], "must match the pattern [a-z_]+"),
        (["trigger", "job", "-p", "DB"], "NAME=VALUE"),
        (["trigger", "job", "--for", "2026-03-29T02:30"], "does not exist in Europe/Berlin"),
        (["rerun", "99999"], "retention has removed it"),
        (["backfill", "job", *span, "-p", "DB=1"], "must match"),
        (["backfill", "job", "--from", "2026-01-02", "--to", "2026-01-01"], "swap them"),
        (["backfill", "job", "--from", "2025-01-01", "--to", "2025-12-31"], "365 times"),
        (["backfill", "upload", *span], "backfill the task that it comes after"),
        (["backfill", "job", "--cancel"], "no backfill of job"),
    ]:
        done = project.ngn(*args, input="")
        assert done.returncode and message in done.stderr, (args, done.stderr)
    assert project.rows("SELECT * FROM task_runs WHERE trigger != 'schedule'") == []


def test_redoing_an_old_date_leaves_tonights_failure_showing(project, report):
    project.write("tasks/job.yaml", NIGHTLY)
    broken = project.write("broken", "")
    project.start()
    tonight = report("trigger", "job", "--wait")
    old = report("trigger", "job", "--for", "2026-01-31", "-p", "DB=crm", "--wait")
    broken.unlink()
    assert project.ngn("rerun", old["id"], "--wait").returncode == 0
    assert (
        notes(project)[1:]
        == [["2026-01-31", "2026-01-31T02:30:00+01:00", "1769823000000", "crm"]] * 2
    )
    [task] = project.rows("SELECT * FROM tasks")
    assert (task["failures_in_row"], task["last_run_id"]) == (1, tonight["id"])
    assert project.ngn("status").returncode == 1
    assert "Side run" in project.ngn("show", old["id"]).stdout

    assert report("rerun", tonight["id"], "--wait")["for_time"] == tonight["for_time"]
    assert project.ngn("status").returncode == 0


def test_a_backfill_across_a_clock_change_runs_each_day_once_through_a_restart(project, report):
    project.write("tasks/job.yaml", NIGHTLY)
    project.start()
    span = ["--from", "2026-03-01", "--to", "2026-04-29"]
    planned = report("backfill", "job", *span, "--dry-run")
    assert notes(project) == []
    assert report("backfill", "job", *span)["total"] == 60
    wait_for(lambda: len(notes(project)) >= 5, "the backfill to be under way")
    project.kill()
    project.start()
    done = project.ngn("backfill", "job", "--wait")
    assert done.returncode == 0 and "[60/60] 2026-04-29T02:30:00+02:00" in done.stderr, done.stderr
    days = [str(date(2026, 3, 1) + timedelta(days=n)) for n in range(60)]
    assert [note[:2] for note in notes(project)] == [
        list(pair) for pair in zip(days, planned, strict=True)
    ]
    assert planned[28] == "2026-03-29T03:00:00+02:00"
    for _, iso, millis, _ in notes(project):
        assert datetime.fromisoformat(iso).timestamp() * 1000 == int(millis)


def test_a_backfill_can_be_cancelled(project, report):
    project.write("tasks/job.yaml", "schedule: '@daily'\ncommand: sleep 600")
    project.start()
    project.ngn("backfill", "job", "--from", "2020-01-01", "--to", "2025-12-31", "--yes")
    wait_for(lambda: project.runs("job", "running"), "its first run")
    assert report("backfill", "job", "--cancel")["status"] == "cancelled"
    project.stop()
    project.start()
    assert project.ngn("backfill", "job", "--wait").returncode == 1
    assert [run["reason"] for run in project.runs("job")] == ["killed"]


@pytest.mark.parametrize(
    "options", [[], ["--for", "2026-01-31", "-p", "DB=crm"]], ids=["now", "side"]
)
def test_a_chain_has_one_time_and_one_outcome(project, report, options):
    project.write("tasks/chain.yaml", CHAIN)
    project.start()
    done = project.ngn("trigger", "dump", *options, "--wait", "--chain")
    inherited = "crm 2026-01-31" if options else "shop 2"
    assert done.returncode == 0 and f"dumped\nup {inherited}" in done.stdout, done.stderr
    assert done.stdout.endswith("pruned\n")

    project.write("broken", "")
    done = project.ngn("trigger", "dump", *options, "--wait", "--chain")
    assert done.returncode == 1 and '"verify" failed' in done.stderr
    chain = report("show", "upload")["chain"]
    assert [run["status"] for run in chain] == ["success", "success", "failure", "skipped"]
    assert [run["after"] for run in chain] == [[], *([run["id"]] for run in chain[:-1])]
    assert len({run["for_time"] for run in chain}) == 1
    assert "prune" in project.ngn("show", "dump").stdout

    before = project.runs("upload")
    assert project.ngn("trigger", "dump", "--alone", "--wait").returncode == 0
    assert project.runs("upload") == before


def test_waiting_for_a_chain_includes_a_follower_that_waits_for_another_run(project):
    project.write(
        "tasks/chain.yaml",
        """
        - {key: a, schedule: "@manual", command: "true"}
        - {key: b, schedule: "@manual", command: "while test -e hold; do sleep 0.05; done"}
        - {key: c, after: [a, b], command: "false"}
        """,
    )
    project.start()
    done = project.ngn("trigger", "b", "--chain")
    assert done.returncode == 0 and "c has not run" in done.stderr
    hold = project.write("hold", "")
    project.ngn("trigger", "b")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(project.ngn, "trigger", "a", "--chain")
        wait_for(lambda: project.runs("a", "success"), "a to end")
        assert project.runs("c") == []
        hold.unlink()
        assert waiting.result().returncode == 1


def test_a_rerun_from_a_step_has_the_time_parameters_and_earlier_outputs(project, report):
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@daily"
        params: {DB: shop}
        steps:
          - {name: dump, command: 'echo dumped >> notes; echo "$DB-$NGN_DATE"', output: FILE}
          - {name: upload, command: 'test -e fixed; echo "$FILE" "$DB" >> notes'}
        """,
    )
    project.start()
    failed = report("trigger", "job", "--for", "2026-01-31", "-p", "DB=crm", "--wait")
    refused = project.ngn("rerun", failed["id"], "--from", "uplaod")
    assert refused.returncode == 1 and "did you mean upload?" in refused.stderr
    project.write("fixed", "")
    assert project.ngn("rerun", failed["id"], "--from", "upload", "--wait").returncode == 0
    assert notes(project) == [["dumped"], ["crm-2026-01-31", "crm"]]


def test_side_runs_send_no_alert_but_a_required_parameter_makes_none(project, report):
    note = f"echo $NGN_EVENT $NGN_RUN_ID >> {project.root}/notes"
    project.configure(f"channels: {{ops: {{command: {note}}}}}")
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@manual"
        params: {VERSION: {required: true}, MODE: full}
        command: "false"
        notify: {to: ops}
        """,
    )
    project.start()
    for options in (["-p", "MODE=quick"], ["--for", "2020-01-01"]):
        assert report("trigger", "job", "-p", "VERSION=1", *options, "--wait")["side_run"]
    assert project.ngn("status").returncode == 0
    own = report("trigger", "job", "-p", "VERSION=2", "--wait")
    assert project.ngn("status").returncode == 1
    assert wait_for(lambda: notes(project), "the alert") == [["failure", str(own["id"])]]
