"""`watch`, under a real daemon, with real files and writers."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from ngnd.core.watch import FinishedFile
from ngnd.sources.watch import backlog
from ngnd.system.thread_rights import call_as
from tests.support import need, wait_for

FILE_COUNT = 5000 if os.environ.get("NGND_SOAK") else 60
LOG_FILE = 'printf "%s\\0%s\\0" "$NGN_FILE" "$(cat "$NGN_FILE")" >> seen'


def watching(project, command=LOG_FILE, watch="in/*", **fields):
    (project.root / "in").mkdir(exist_ok=True)
    project.write("tasks/job.yaml", json.dumps({"watch": watch, "command": command, **fields}))
    return project.root / "in"


def seen(project):
    """The name and content of each file, as the runs found them."""
    path = project.root / "seen"
    parts = os.fsdecode(path.read_bytes()).split("\0")[:-1] if path.exists() else []
    names = (name.removeprefix(f"{project.root}/in/") for name in parts[::2])
    return list(zip(names, parts[1::2], strict=False))


def drop_and_wait(project, name):
    """Files run in order, so this shows that no earlier one is still to come."""
    (project.root / "in" / name).write_text("x")
    wait_for(lambda: (name, "x") in seen(project), name)


def test_each_file_of_a_flood_gets_one_run_and_none_is_read_half_written(project, tmp_path):
    need(shutil.which("rsync"), "rsync is one of the writers")
    folder = watching(project, watch={"path": "in/*", "settle": "1s"}, overlap="allow")
    names = [f"file-{number}" for number in range(FILE_COUNT)]
    slow, synced, while_down, plain = names[:5], names[5::3], names[6::3], names[7::3]
    (tmp_path / "remote").mkdir()
    for name in synced:
        (tmp_path / "remote" / name).write_text("whole")
    project.start()
    writers = [(folder / name).open("w", buffering=1) for name in slow]
    for writer in writers:
        writer.write("wh")
        writer.flush()
    subprocess.run(["rsync", "-a", f"{tmp_path}/remote/", folder], check=True)
    for name in plain:
        (folder / name).write_text("whole")
    wait_for(lambda: len(seen(project)) > FILE_COUNT // 6, seconds=300)
    project.kill()
    for name in while_down:
        (folder / name).write_text("whole")
    project.start()
    wait_for(lambda: len(seen(project)) >= FILE_COUNT - len(slow), seconds=900)
    for writer in writers:
        writer.write("ole")
        writer.close()
    wait_for(lambda: len(project.runs("job", "success")) >= FILE_COUNT)
    project.stop()
    project.start()
    drop_and_wait(project, "last")
    assert Counter(seen(project)) == Counter([*((name, "whole") for name in names), ("last", "x")])


def test_a_file_outlasts_a_fire_that_lacks_what_it_requires(project):
    folder = watching(project, requires="/no/such/mount", wait="0s", retry=1)
    project.start()
    (folder / "early").write_text("x")
    wait_for(lambda: project.runs("job", "failure"))
    watching(project, requires="/proc")
    wait_for(lambda: seen(project) == [("early", "x")])


def test_names_stay_text_and_only_ordinary_matching_files_fire(project):
    folder = watching(project, watch="in/**/*.{csv,txt}")
    project.start()
    drop_and_wait(project, "first.txt")
    odd = ["$(touch pwned).csv", "a\nb \x1b[31m.csv", "-rf.csv", os.fsdecode(b"\xff\xfe.csv")]
    (folder / ".hidden.csv").write_text("x")
    (folder / "other.png").write_text("x")
    (folder / "link.csv").symlink_to(folder / "first.txt")
    os.mkfifo(folder / "pipe.csv")
    for name in odd:
        (folder / name).write_text("x")
    (folder / "a/b").mkdir(parents=True)
    drop_and_wait(project, "a/b/deep.csv")
    assert [name for name, _ in seen(project)] == ["first.txt", *odd, "a/b/deep.csv"]
    assert not (project.root / "pwned").exists()
    shown = project.ngn("show", project.runs("job")[2]["id"]).stdout
    assert "File" in shown
    assert "\x1b" not in shown


def test_a_runs_own_changes_do_not_fire_but_a_later_one_does(project):
    folder = watching(project, f'{LOG_FILE}; sed -i s/x/done/ "$NGN_FILE"')
    project.start()
    drop_and_wait(project, "a")
    drop_and_wait(project, "b")
    (folder / "a").open("a").close()
    drop_and_wait(project, "c")
    wait_for(lambda: len(project.runs("job", "success")) == 3)
    (folder / "a").write_text("again")
    wait_for(lambda: len(seen(project)) == 4)
    assert seen(project) == [("a", "x"), ("b", "x"), ("c", "x"), ("a", "again")]


def test_files_wait_out_a_pause_and_a_failed_one_can_be_run_again(project):
    folder = watching(project, f"{LOG_FILE}; test -e works", retry={"attempts": 2, "delay": "0s"})
    project.start()
    drop_and_wait(project, "a")
    wait_for(lambda: len(project.runs("job", "failure")) == 2)
    project.ngn("pause", "job", check=True)
    (folder / "b").write_text("x")
    (project.root / "works").touch()
    project.ngn("rerun", project.runs("job")[0]["id"], check=True)
    wait_for(lambda: project.runs("job", "success"))
    assert [name for name, _ in seen(project)] == ["a", "a", "a"]
    project.ngn("resume", "job", check=True)
    wait_for(lambda: ("b", "x") in seen(project))
    assert not project.runs("job", "skipped")


def test_a_file_whose_fire_is_skipped_gets_another(project):
    watching(project, exclusive="db")
    holder = {
        "schedule": "@manual",
        "exclusive": "db",
        "command": "until [ -e go ]; do sleep 0.1; done",
    }
    project.write("tasks/holder.yaml", json.dumps(holder))
    project.start()
    project.ask("trigger", task="holder")
    wait_for(lambda: project.runs("holder", "running"))
    (project.root / "in/a").write_text("x")
    wait_for(lambda: project.runs("job", "skipped"))
    (project.root / "go").touch()
    wait_for(lambda: seen(project) == [("a", "x")])


def test_a_folder_is_read_with_the_rights_of_the_tasks_user(project):
    need(os.geteuid() == 0, "only root runs tasks as other users")
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users
        os.chmod(top, 0o755)
        for name, mode in (("open", 0o755), ("closed", 0o750)):
            Path(top, name).mkdir(mode)
            Path(top, name, "secret-name").touch()
            watch = {"path": f"{top}/{name}/", "settle": "10ms"}
            fields = {"watch": watch, "user": "nobody", "cwd": "/", "command": "true"}
            project.write(f"tasks/{name}.yaml", json.dumps(fields))
        project.start()
        wait_for(lambda: project.runs("open"))
        wait_for(lambda: "Permission denied" in project.ngn("status").stdout)
        assert project.ngn("status").returncode == 1
        assert not project.runs("closed")
        assert "secret-name" not in project.log.replace("open/secret-name", "")


def test_a_limited_thread_leaves_the_others_as_they_were():
    need(os.geteuid() == 0, "only root has other users' rights to give up")
    before = os.getgroups(), os.listdir("/root")
    status = call_as("nobody", None, lambda: Path("/proc/thread-self/status").read_text())
    account = pwd.getpwnam("nobody")
    assert f"Groups:\t{account.pw_gid} \n" in status
    with pytest.raises(PermissionError):
        call_as("nobody", None, lambda: os.listdir("/root"))
    assert (os.getgroups(), os.listdir("/root")) == before


def test_files_past_the_limit_wait_in_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_WAITING_FILES", 3)
    monkeypatch.setattr(backlog, "_REMEMBERED_GONE_FILES", 2)
    paths = [str(tmp_path / str(number)) for number in range(8)]
    for path in paths:
        Path(path).touch()
    files, taken, were_full = backlog.FileBacklog([], []), [], []
    for now in (0, 10, 20):
        files.add_listed(paths, now)
        were_full.append(files.is_full)
        files.advance(now + 6)
        while file := files.take(now + 6):
            taken.append(files.finish(FinishedFile(file, 0), now).path)
    assert (taken, were_full) == (paths, [True, True, False])
    for path in paths[1:]:
        os.remove(path)
    assert files.forget_gone_files() == paths[1:-2]
