import os
import subprocess
import sys

import pytest

from ngnd.core import locations
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.globs import matcher
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Retention
from ngnd.sources.check import read_task_file
from ngnd.sources.check_paths import check_paths
from ngnd.sources.locate import history_path, locate
from ngnd.sources.settings_file import load_settings, parse_settings

PROJECT = locations.project("/p")


def parsed(text, where=PROJECT):
    return parse_settings(text.encode(), where, "ngn.yaml")


def test_projects_and_the_service_have_their_own_defaults():
    project, service = parsed("# nothing"), parsed("", locations.SERVICE)
    assert (project.executor, project.port, project.env_file) == ("auto", 4545, "/p/.env")
    assert (service.executor, service.port, service.env_file) == ("scope", None, None)
    assert [source.location for source in project.sources] == ["/p/tasks"]
    assert [(source.location, source.users) for source in service.sources] == [
        ("/etc/ngn.d", None),
        ("/var/lib/ngn/definitions.sqlite", None),
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("db_path: data/h.db", "/p/data/h.db"),
        ("db_path: file:./h.db", "/p/h.db"),
        ("db_path: file:///a/my%20h.db", "/a/my h.db"),
        ("db_path: ':memory:'", ":memory:"),
        ("env_file: none", None),
        ("executor: process", "process"),
        ("max_running: 4", 4),
        ("retention: 7d", Retention(age=7 * 86_400_000)),
        ("retention: {size: 2G, keep: 5}", Retention(size=2 << 30, keep=5)),
        ("coordinator: sqlite:c.db", "sqlite:/p/c.db"),
        ("metrics_listen: 9464", ("127.0.0.1", 9464)),
        ("metrics_listen: '[::1]:9464'", ("::1", 9464)),
        ("port: none", None),
    ],
)
def test_an_option_gives_its_value(text, value):
    assert getattr(parsed(text), text.partition(":")[0]) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dbPath: x", "ngn.yaml:1: dbPath: is not known; did you mean db_path?"),
        ("port: 1\nport: 2", "ngn.yaml:2: port: is given twice"),
        ("max_running: 0", "max_running: must be a whole number"),
        ("retention: 30", "retention: 30 has no unit"),
        ("handlers: app.py", "module:attribute"),
        ("match: ../x/*.py", "match: must name files below"),
        ("defaults:\n  timeout: 30", "ngn.yaml:2: defaults.timeout: 30 has no unit"),
        ("defaults: {key: a}", "defaults.key: cannot have a default"),
        ("defaults: [a]", "defaults: needs a mapping"),
        ("defaults: {notify: {to: ops}}", "defaults.notify.to: 'ops' is not a channel"),
        ("channels:\n  ops: {webhook: 'x://hunter2'}", "ngn.yaml:2: channels.ops: webhook"),
        ("coordinator: mysql://u:hunter2@db", "coordinator: must be"),
        ("db_path: postgres://u:hunter2@db", "db_path: must be"),
        ("sources:\n- {type: sqlite, path: a}\n- {type: htp}", ":3: sources.type: must be"),
        ("sources: [{type: sqlite, path: a, sync: 5s}]", "sources.sync: is not known"),
        ("sources: [{type: file, path: a}, {type: file, path: a}]", "is a source already"),
        ("sources: [{type: file, path: a, ping: true}]", "for a source with `users`"),
        ("- a", "one mapping"),
    ],
)
def test_a_bad_option_is_named(text, message):
    with pytest.raises(DefinitionError) as caught:
        parsed(text)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["executor: auto", "port: 4545", "db_path: h.db", "db_path: ':memory:'"]
)
def test_some_settings_are_for_projects_only(text):
    with pytest.raises(DefinitionError, match=text.partition(":")[0]):
        parsed(text, locations.SERVICE)


def test_the_service_confines_other_sources_to_its_own_user():
    text = "sources: [{type: postgres, url: 'postgresql://u:hunter2@db/shop?password=hunter2'}]"
    source = parsed(text, locations.SERVICE).sources[-1]
    assert (source.name, source.users, source.sync) == ("postgresql://db/shop", ("ngn",), 60_000)
    assert "hunter2" not in repr(source)


def test_a_project_is_chosen_by_root_or_by_a_settings_file_that_the_caller_owns(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert locate(None) == locations.SERVICE
    assert locate(".") == locations.project(str(tmp_path))
    (tmp_path / "ngn.yaml").touch()
    assert locate(None) == locate(".")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert locate(None) == locations.SERVICE
    with pytest.raises(RefusedError):
        locate("missing")


def test_the_history_is_found_cheaply_and_despite_other_bad_options(tmp_path):
    (tmp_path / "ngn.yaml").write_text("port: x\n# db_path: h.db\n")
    code = (
        "import sys; from ngnd.sources.locate import *; history_path(locate(sys.argv[1]));"
        " assert not {'yaml', 'dataclasses'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (tmp_path / "ngn.yaml").write_text("port: x\ndb_path: h.db\n")
    assert history_path(locate(str(tmp_path))) == f"{tmp_path}/h.db"
    with pytest.raises(RefusedError, match=r"ngn\.yaml:1: port"):
        load_settings(locate(str(tmp_path)))


@pytest.mark.parametrize(
    ("good", "mistake", "tasks"),
    [
        ("after: elsewhere\ncommand: x\ntimeout: 5m", "5m", 1),
        ("timing = '@daily'\nbudget = '5m'\ndef task(ctx): pass", "5m", 1),
        ("@daily file:/a timeout=5m\n@daily file:/b", "5m", 2),
        ("retention: 5d", "5d", 0),
    ],
)
def test_a_named_file_is_checked_whatever_its_name(tmp_path, good, mistake, tasks):
    copy, settings = tmp_path / "1234", parsed("")
    copy.write_text(good)
    found, problems, _ = check_paths(settings, [str(copy)])
    assert (len(found), problems) == (tasks, [])
    copy.write_text(good.replace(mistake, "5"))
    assert ["has no unit" in p.message for p in check_paths(settings, [str(copy)]).errors] == [True]


def test_named_folders_and_missing_files(tmp_path):
    (tmp_path / "tasks/sub").mkdir(parents=True)
    for name in ("a.yaml", "sub/b.yaml"):
        (tmp_path / "tasks" / name).write_text("every: 1m\ncommand: x")
    settings = load_settings(locations.project(str(tmp_path)))
    tasks, problems, _ = check_paths(
        settings, [f"{tmp_path}/tasks/sub", f"{tmp_path}/missing.yaml"]
    )
    assert [task.key for task in tasks] == ["sub/b"]
    assert [problem.message for problem in problems] == [
        "cannot be read: No such file or directory"
    ]


@pytest.mark.parametrize(
    ("name", "code"), [("one.py", "def task(ctx): pass"), ("one.yaml", "every: 1m\ncommand: x")]
)
def test_a_single_file_may_be_given_a_schedule(name, code):
    task = read_task_file(f"/p/{name}", parsed(""), code=code, timing="* * * * * *")
    assert (task.key, task.timing.expression) == ("one", "* * * * * *")


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("t/**/*.py", "t/a.py", True),
        ("t/**/*.py", "t/x/y/a.py", True),
        ("t/*.py", "t/x/a.py", False),
        ("t/**", "t/x/a.py", True),
        ("u/**", "t/a.py", False),
        ("./t/[ab].p?", "t/a.py", True),
    ],
)
def test_glob_patterns_match_paths(pattern, path, matches):
    assert matcher([pattern])(path) is matches


def test_braces_in_match_are_choices():
    sources = parsed('match: "{tasks,jobs}/*.{py,yaml}"').sources
    assert [source.match for source in sources] == [
        ("/p/tasks/*.py", "/p/tasks/*.yaml"),
        ("/p/jobs/*.py", "/p/jobs/*.yaml"),
    ]
    with pytest.raises(DefinitionError, match="over 1,000 patterns"):
        parsed(f'match: "tasks/{"{a,b}" * 40}"')
