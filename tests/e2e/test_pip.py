"""From a fresh clone to running jobs, with no package and no systemd."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.images import CHECKOUT


def run(*argv, cwd):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the work tree as it stands, less the tests."""
    clone = tmp_path / "clone"
    for folder in ("ngnd", "packaging"):
        shutil.copytree(CHECKOUT / folder, clone / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / file, clone)
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=x", "-c", "user.email=x@example.org", "commit", "-mx", cwd=clone)
    return clone


def test_pip_installs_from_a_git_url_with_no_compiler(clone, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    install = ["venv/bin/pip", "install", "--only-binary=:all:", f"git+file://{clone}"]
    run(*install, cwd=tmp_path)
    installed = next(tmp_path.glob("venv/lib/*/site-packages"))
    shipped = run("git", "ls-files", "ngnd", cwd=clone).splitlines()
    assert [file for file in shipped if not (installed / file).exists()] == []
    shutil.rmtree(clone)

    ngn, root = tmp_path / "venv/bin/ngn", tmp_path / "project"
    root.mkdir()
    run(ngn, "init", cwd=root)
    assert run(ngn, "help", "tasks", cwd=root).startswith("# ngn-tasks(7)")
    for name in ("python.py", "shell.yaml"):
        run(ngn, "add", name, cwd=root)
        run(ngn, "run:once", f"tasks/{name}", cwd=root)

    runs = json.loads(run(ngn, "runs", "--json", cwd=root))
    outcomes = [(row["task"], row["status"], row["executor"]) for row in runs]
    assert outcomes == [("shell", "success", "process"), ("python", "success", "process")]


def test_try_shows_a_success_a_timeout_and_a_memory_kill(clone):
    output = run(clone / "packaging/try", cwd=clone)
    ngn = [clone / ".venv/bin/ngn", "--root", clone / ".venv/example"]
    runs = json.loads(run(*ngn, "runs", "--json", cwd=clone))

    outcomes = {(row["task"], row["status"], row["reason"]) for row in runs}
    assert outcomes >= {
        ("works", "success", None),
        ("hangs", "failure", "timeout"),
        ("leaks", "failure", "oom"),
    }
    assert f"Executor: {runs[-1]['executor']}" in output
    assert run("git", "status", "--porcelain", cwd=clone) == ""
