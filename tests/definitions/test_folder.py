"""The folder source: which files it reads, how it follows edits, and last good versions."""

import itertools
import os
import random
import shutil
import sqlite3
import stat
import threading
from pathlib import Path

import pytest

from ngnd.sources import folder_poller, last_good
from tests.support import wait_for
from tests.support.catalog import TASK


def test_what_is_read_and_what_is_ignored(watched):
    names = "a.yaml b.yml sub/c.d.yaml E.YAML a.yaml~ a.yaml.dpkg-old .f.yaml _g.yaml _x/h.yaml"
    for name in names.split():
        watched.define(name)
    assert sorted(watched.start().tasks) == ["E", "a", "b", "sub/c.d"]
    assert watched.problems == []


def test_match_narrows_the_files_but_not_the_keys(watched):
    for name in ("a.yaml", "sub/b.yaml", "sub/deep/c.yaml", "../jobs/d.yaml", "../jobs/x/e.yaml"):
        watched.define(name)
    watched.write("ngn.yaml", "match: ['tasks/sub/**/*.yaml', './jobs/*.yaml']")
    assert sorted(watched.start().tasks) == ["d", "sub/b", "sub/deep/c"]
    watched.write("ngn.yaml", "match: tasks/a.*")
    watched.reload()
    assert (list(watched.tasks), watched.problems) == (["a"], [])


def test_an_edit_reads_one_file_and_changes_one_task(watched):
    for number in range(50):
        watched.define(f"job-{number}.yaml")
    built = []
    watched.why_cannot_run = lambda task: built.append(task.key)
    watched.start()
    built.clear()
    watched.define("job-7.yaml", "new")
    watched.wait_program("job-7", "new")
    assert (built, len(watched.changes[-1].updated)) == (["job-7"], 1)


def test_subfolders_can_be_added_moved_and_removed(watched):
    watched.start().define("a/b/c.yaml")
    watched.wait_program("a/b/c", "true")
    (watched.folder / "a").rename(watched.folder / "z")
    wait_for(lambda: list(watched.tasks) == ["z/b/c"])
    watched.define("z/b/c.yaml", "new")
    watched.wait_program("z/b/c", "new")
    shutil.rmtree(watched.folder / "z")
    wait_for(lambda: not watched.tasks)
    assert watched.ever_reported() == []


def test_links_are_followed_to_their_targets(watched):
    watched.start()
    for release in ("one", "two"):
        watched.define(f"../{release}/job.yaml", release)
    (watched.root / "current").symlink_to("one")
    (watched.folder / "file.yaml").symlink_to("../current/job.yaml")
    (watched.folder / "dir").symlink_to("../current")
    (watched.folder / "loop").symlink_to(".")

    def both_run(program):
        watched.wait_program("file", program)
        watched.wait_program("dir/job", program)

    both_run("one")
    (watched.root / "one/job.yaml").write_text(TASK.format("edited"))
    both_run("edited")
    (watched.root / "next").symlink_to("two")
    (watched.root / "next").rename(watched.root / "current")
    both_run("two")
    watched.define("../two/job.yaml", "renamed")
    both_run("renamed")
    assert (sorted(watched.tasks), watched.ever_reported()) == (["dir/job", "file"], [])
    (watched.root / "two").rename(watched.root / "away")
    wait_for(lambda: len(watched.problems) == 2)
    assert watched.ever_removed() == []
    (watched.root / "away").rename(watched.root / "two")
    wait_for(lambda: not watched.problems)
    (watched.folder / "dir").unlink()
    wait_for(lambda: list(watched.tasks) == ["file"])


def test_special_files_are_rejected_without_affecting_others(watched):
    watched.define("good.yaml")
    os.mkfifo(watched.folder / "pipe.yaml")
    (watched.folder / "ring.yaml").symlink_to("ring.yaml")
    watched.define(os.fsdecode(b"caf\xe9.yaml"))
    watched.start()
    assert (list(watched.tasks), len(watched.problems)) == (["good"], 3)
    for problem in watched.problems:
        str(problem).encode()


def test_no_way_of_saving_shows_a_task_as_gone_or_half_written(watched, monkeypatch):
    monkeypatch.setattr(
        folder_poller, "MISSING_FILE_GRACE_S", 20
    )  # this test's own thread may be held up
    path = watched.define("job.yaml")
    watched.start()

    def in_two_writes(text):
        with path.open("w") as file:
            file.write(text)
            file.flush()
            watched.catch_up()
            file.write("nice: 5\n")

    def as_vim(text):
        path.rename(f"{path}~")
        watched.catch_up()
        in_two_writes(text)
        os.unlink(f"{path}~")

    def as_git(text):
        path.unlink()
        in_two_writes(text)

    def as_ansible(text):
        watched.write("tasks/job.yaml", f"{text}nice: 5\n")

    watched.catch_up()
    chance = random.Random(5)
    for number in range(16):
        chance.choice([in_two_writes, as_vim, as_git, as_ansible])(TASK.format(f"v{number}"))
    watched.wait_program("job", "v15")
    seen = {task.nice for c in watched.changes[1:] for task in c.updated if task.key == "job"}
    assert (seen, watched.ever_removed(), watched.ever_reported()) == ({5}, [], [])


def test_a_file_being_written_is_not_read_at_a_start_or_reload(watched):
    path = watched.define("job.yaml", "old")
    watched.start().stop()
    with path.open("w") as file:
        file.write(TASK.format("new"))
        file.flush()
        watched.start().reload()
        assert watched.program("job") == "old"
    watched.wait_program("job", "new")


def test_renaming_a_file_with_its_own_key_never_removes_the_task(watched):
    path = watched.write("tasks/a.yaml", "key: k\n" + TASK.format("x"))
    watched.start()
    path.rename(watched.folder / "b.yaml")
    wait_for(lambda: watched.tasks["k"].origin.file.endswith("b.yaml"))
    assert (watched.ever_removed(), watched.ever_reported()) == ([], [])


def test_a_missing_folder_changes_nothing_but_an_empty_one_does(watched):
    watched.define("job.yaml")
    watched.start()
    watched.folder.rename(watched.root / "away")
    assert watched.wait_problem("No such file").key == "@schedule"
    assert list(watched.start().tasks) == ["job"]
    watched.folder.mkdir()
    wait_for(lambda: not watched.tasks and not watched.problems)


@pytest.mark.parametrize("damage", ["timeout: 30\n", "kye: x\n", "command: [\n", "\0"])
def test_the_last_good_version_survives_a_restart_and_can_be_disabled(watched, damage):
    text = "key: k\n" + TASK.format("old")
    watched.write("tasks/job.yaml", text)
    good = watched.start().tasks["k"]
    watched.stop()
    watched.write("tasks/job.yaml", text.replace("old", "new") + damage)
    assert watched.start().tasks == {"k": good}
    assert [problem.key for problem in watched.problems] == ["k"]
    watched.write("tasks/job.yaml", f"{text}{damage}\nenabled: false\n")
    wait_for(lambda: not watched.tasks["k"].enabled)
    watched.write("tasks/job.yaml", text + damage)
    assert not watched.start().tasks["k"].enabled
    mode = os.stat(f"{watched.locations.state}/last-good.sqlite").st_mode
    assert stat.S_IMODE(mode) == 0o600


def test_a_restart_remembers_deletions_and_who_had_a_key(watched):
    watched.write("tasks/b.yaml", "key: k\n" + TASK.format("first"))
    gone = watched.define("gone.yaml")
    watched.start().stop()
    gone.unlink()
    watched.write("tasks/a.yaml", "key: k\n" + TASK.format("second"))
    assert (list(watched.start().tasks), watched.program("k")) == (["k"], "first")
    watched.write("tasks/gone.yaml", "[")
    assert list(watched.start().tasks) == ["k"]


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_a_cycle_made_while_stopped_rejects_the_edited_task(watched, first, second):
    watched.define(f"{first}.yaml")
    watched.write(f"tasks/{second}.yaml", f"after: {first}\ncommand: x")
    before = watched.start().tasks
    watched.stop()
    watched.write(f"tasks/{first}.yaml", f"after: {second}\ncommand: x")
    assert watched.start().tasks == before
    assert [problem.key for problem in watched.problems] == [first]


def test_a_last_good_version_follows_new_settings(watched):
    watched.write("ngn.yaml", "channels: {ops: {command: cat}}")
    watched.write("tasks/job.yaml", TASK.format("x") + "notify: {to: ops}")
    watched.start()
    watched.write("ngn.yaml", "defaults: {nice: 7}")
    watched.reload()
    assert (watched.tasks["job"].nice, watched.problems[0].field) == (7, "notify.to")
    assert watched.start().tasks["job"].nice == 7


def test_a_veto_rejects_an_edit(watched):
    watched.why_cannot_run = lambda task: (
        task.limits.cpu and "limits.cpu: this host has no controller"
    )
    watched.define("job.yaml")
    watched.start().write("tasks/job.yaml", TASK.format("new") + "limits:\n  cpu: 5%\n")
    found = watched.wait_problem("no controller")
    assert (found.line, found.field, watched.program("job")) == (4, "limits.cpu", "true")


def test_last_good_versions_that_cannot_be_saved_are_saved_later(watched, monkeypatch, caplog):
    monkeypatch.setattr(last_good, "_RETRY_S", 0.05)
    obstacle = Path(watched.locations.state)
    obstacle.touch()
    watched.define("job.yaml")
    assert list(watched.start().tasks) == ["job"]
    wait_for(lambda: "cannot save" in caplog.text)
    obstacle.unlink()
    wait_for(lambda: last_good.LastGoodStore(watched.locations.state).load())


def test_damaged_last_good_versions_are_set_aside(watched):
    store = watched.write(".ngn/last-good.sqlite", "not a database" * 100)
    watched.define("job.yaml")
    watched.start().stop()
    assert sqlite3.connect(store).execute("SELECT key FROM definitions").fetchall() == [("job",)]


def test_an_idle_folder_causes_no_wake_ups(watched):
    before = set(threading.enumerate())
    watched.start().catch_up()
    (thread,) = [one for one in set(threading.enumerate()) - before if one.name == "source"]
    call = Path(f"/proc/self/task/{thread.native_id}/syscall")
    # The third argument of poll is its timeout, and ppoll's a null pointer: for ever.
    wait_for(lambda: call.read_text().split()[3:4] in (["0xffffffff"], ["0x" + "f" * 16], ["0x0"]))
    watched.stop()
    wait_for(lambda: not thread.is_alive())


def test_a_scheduler_loses_no_fire_while_its_file_is_saved_and_broken(project):
    text = "every: 200ms\ncommand: ['true']\noverlap: allow\ngrace: 10m\ncatch_up: all\n"
    path = project.write("tasks/job.yaml", text)
    project.start()
    saves = itertools.cycle([text, f"{text}timout: 5s\n", f"{text}nice: 1\n", "every: [\n"])

    def save_again():
        project.write("tasks/job.yaml", next(saves))
        path.write_text(next(saves))
        project.write("tasks/job.yaml", next(saves))
        return len(project.runs("job", "success")) >= 8

    wait_for(save_again, "eight runs")
    fires = sorted(run["scheduled_for"] for run in project.runs("job"))[:8]
    assert {later - earlier for earlier, later in itertools.pairwise(fires)} == {200}
