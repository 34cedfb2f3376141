import json
import os
import random

import jsonschema
import pytest
import yaml

from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.fields import FIELDS, build_task
from ngnd.core.definitions.json_schema import json_schema
from ngnd.core.params import Param
from ngnd.core.task import (
    ApiTarget,
    Breaker,
    FileTarget,
    HandlerTarget,
    Limits,
    Notify,
    Origin,
    Retry,
    Sandbox,
    Step,
    StepsTarget,
)
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.reboot import RebootTrigger
from ngnd.core.triggers.registry import trigger_field_names

BASE = {"schedule": '"0 1 * * *"', "command": "[x]"}
SETTINGS = "handlers: app:registry\nchannels: {ops: {command: cat}}\n"
API = "target: {type: api, url: 'http://127.0.0.1/'}"
HANDLER = "target: {type: handler, key: k}"


def with_base(text):
    """The text, and whichever of a schedule and a command it lacks."""
    names = {line.partition(":")[0] for line in text.split("\n")}
    when = names & trigger_field_names()
    lines = [text, "" if when else f"schedule: {BASE['schedule']}"]
    return "\n".join([*lines, "" if names & {"command", "steps", "target"} else "command: [x]"])


GOOD = [
    ("secrets: {A: {path: /a, as: file}, B: {path: /b}, C: /c}", "file_secrets", ("A",)),
    ("requires: db", "requires", ("db.service",)),
    ("requires: [pg@15-a.service, //srv/nas/]", "requires", ("pg@15-a.service", "/srv/nas")),
    ("requires: php8.2-fpm", "requires", ("php8.2-fpm.service",)),
    ("wait: 1h\nrequires: /srv", "wait", 3_600_000),
    ("key: Büro 1", "key", "Büro 1"),
    ("description: no", "description", "no"),
    ("enabled: No", "enabled", False),
    ('schedule: "@Manual"', "timing", ManualTrigger()),
    ('timing: "@reboot"', "timing", RebootTrigger()),
    ('expression: "@reboot"', "each_host", True),
    ("every: 90m", "timing", IntervalTrigger(5_400_000)),
    ("every: {interval: 2 min, from: end}", "timing", IntervalFromEndTrigger(120_000)),
    ("timezone: Europe/Berlin", "timezone", "Europe/Berlin"),
    ("jitter: 1h30m", "jitter", 5_400_000),
    ("grace: 0s", "grace", 0),
    ("timezone: Asia/Tokyo\nevery: 90m", "timezone", "Asia/Tokyo"),
    ("jitter: 1m\nschedule: '@reboot'", "jitter", 60_000),
    ("grace: 1h\nschedule: '@reboot'", "grace", 3_600_000),
    ("catch_up: last\nevery: {interval: 1m, from: end}", "catch_up", "last"),
    ("retry: {attempts: 1, delay: 1s, breaker: {after: 2}}", "retry", Retry(1, 1000, Breaker(2))),
    ("catch_up: last", "catch_up", "last"),
    ("params: {DB: shop, N: 3}", "params", (Param("DB", "shop"), Param("N", "3"))),
    (
        "params: {DB: {default: a, choices: [a, b], pattern: '[a-z]', description: d}}",
        "params",
        (Param("DB", "a", ("a", "b"), "[a-z]", "d"),),
    ),
    ("params: {DB: {required: true}}\nschedule: '@manual'", "params", (Param("DB"),)),
    ("command: a | b", "target", FileTarget(("bash", "-e", "-o", "pipefail", "-c", "a | b"))),
    ("command: a\nshell: /bin/sh", "target", FileTarget(("/bin/sh", "-c", "a"))),
    ("command: [a, 010, no, ~, $X]", "target", FileTarget(("a", "010", "no", "~", "$X"))),
    ("target: {type: file, path: /a, args: [1]}", "target", FileTarget(("/a", "1"))),
    ("target: {type: file, path: a.py}\npython: /v/py", "target", FileTarget(("/v/py", "a.py"))),
    (API, "target", ApiTarget("http://127.0.0.1/")),
    (API, "timeout", 30_000),
    (HANDLER, "target", HandlerTarget("k")),
    (f"{HANDLER}\npreload: [requests, shop.setup]", "preload", ("requests", "shop.setup")),
    (f"{HANDLER}\nbudget: 5s", "budget", 5000),
    ("success_codes: [0, 24]", "success_codes", (0, 24)),
    ("condition: [test, -e, f]", "condition", ("test", "-e", "f")),
    (
        "steps: [{name: a, command: x, output: A}, {name: b, command: [y], success_codes: 3}]"
        "\nshell: sh\nsuccess_codes: [0, 1]",
        "target",
        StepsTarget(
            (
                Step("a", ("sh", "-c", "x"), success_codes=(0, 1), output="A"),
                Step("b", ("y",), success_codes=(3,)),
            )
        ),
    ),
    ("steps: [{name: a, command: [x]}]", "timeout", 86_400_000),
    (
        "steps: [{name: a, command: [x]}]\nretry: {attempts: 2, resume: true}",
        "retry",
        Retry(2, resume=True),
    ),
    ("finally: [y]", "final_step", Step("finally", ("y",), timeout=60_000)),
    (
        "finally: {command: [y], timeout: 5m, cwd: /srv, env: {A: b}}",
        "final_step",
        Step("finally", ("y",), cwd="/srv", env=(("A", "b"),), timeout=300_000),
    ),
    ("cwd: /srv", "cwd", "/srv"),
    ("cwd: '~'", "cwd", os.path.expanduser("~")),
    (
        "env: {AT: 18:30, MODE: 0755, FLAG: on, V: 1.10, E: ''}",
        "env",
        (("AT", "18:30"), ("MODE", "0755"), ("FLAG", "on"), ("V", "1.10"), ("E", "")),
    ),
    ("env_file: /e", "env_file", ("/e",)),
    ("env_file: [/e, /f]", "env_file", ("/e", "/f")),
    ("stdin: |\n  a\n  b", "stdin", "a\nb\n"),
    ("umask: 027", "umask", 0o27),
    ("nice: 010", "nice", 10),
    ("ionice: 0", "ionice", 0),
    ("ionice: idle", "ionice", "idle"),
    ("env_file: [/e, -/f]", "optional_env_files", ("/f",)),
    ("sandbox: {protect: tmp}", "sandbox", Sandbox(False, protect=("tmp",))),
    ("secrets: {TOKEN: /t}", "secrets", (("TOKEN", "/t"),)),
    ("description: x", "timeout", 86_400_000),
    ("timeout: none", "timeout", None),
    ("kill_after: 500ms", "kill_after", 500),
    ("leftovers: wait", "leftovers", "wait"),
    (
        "limits: {memory: 512M, cpu: 50%, tasks: 9, io_weight: 5, open_files: 64, output: 2K}",
        "limits",
        Limits(512 << 20, 50, 9, 5, 64, 2048),
    ),
    ("sandbox: system", "sandbox", Sandbox(False)),
    ("sandbox: {writable: /a, network: yes}", "sandbox", Sandbox(True, ("/a",), (), True)),
    ("allow_setuid: true", "allow_setuid", True),
    ("allow_setuid: false", "allow_setuid", False),
    ("sandbox: system", "allow_setuid", False),
    ("overlap: queue", "overlap", "queue"),
    ("exclusive: db", "exclusive", ("db",)),
    ("exclusive: [a, b]\nlock_wait: 1m", "lock_wait", 60_000),
    ("retry: 2", "retry", Retry(3)),
    (
        "retry: {attempts: 2, delay: 1s, breaker: {after: 5, max_skip: 16}}",
        "retry",
        Retry(2, 1000, Breaker(5, 16)),
    ),
    ("cascade: keep", "cascade", "keep"),
    ("notify: {to: ops, stale: 26h}", "notify", Notify(("ops",), stale=93_600_000)),
    ("notify: {to: ops, repeat: none}", "notify", Notify(("ops",), repeat=None)),
    ("notify: {to: ops, slow: 2h}", "notify", Notify(("ops",), slow=7_200_000)),
    ("notify: {to: 'mailto:root'}", "notify", Notify(("mailto:root",))),
    ("ping: https://example.com/p", "ping", "https://example.com/p"),
    ("each_host: true", "each_host", True),
    ('hosts: [GPU, "db-*"]', "hosts", ("gpu", "db-*")),
]

BAD = [
    ("access: {view: root}", "access", "only the service has delegates"),
    ("access: {veiw: root}", "access.veiw", "did you mean view?"),
    ("user: private", "user", "only the service makes private accounts"),
    ("secrets: {A: {as: file}}", "secrets.A", "needs `path`"),
    ("secrets: {A: {path: /a, as: fil}}", "secrets.A.as", "did you mean file?"),
    ("sandbox: {syscalls: ~@mont}", "sandbox.syscalls", "did you mean @mount?"),
    ("sandbox: {syscalls: '@mount ~reboot'}", "sandbox.syscalls", "a ~ in front of them all"),
    ("sandbox: {syscalls: '~mount:EROFS'}", "sandbox.syscalls", "takes no error number"),
    ("sandbox: {syscalls: ~execve}", "sandbox.syscalls", "no job can start"),
    ("sandbox: {syscalls: []}", "sandbox.syscalls", "is an empty list"),
    ("requires: db web", "requires", "write several as"),
    ("requires: db*", "requires", "one unit or one path"),
    ("requires: postgresql@.service", "requires", "name an instance"),
    ("requires: srv/nas", "requires", "must be a full path"),
    ("wait: 5m", "wait", "has nothing to wait for"),
    ("at: tomorrow", "at", "write 2030-01-31 09:00"),
    (f"at: {['2030-01-01'] * 101}", "at", "over 100 items"),
    ("calendar: 0 3 * * *", "calendar", "goes in schedule"),
    (f"schedule: {['@daily'] * 51}", "schedule", "over 50 items"),
    ("schedule: ['@daily', '@reboot']", "schedule", "cannot be in a list"),
    ("watch: in/.*", "watch", "dot-file"),
    ("overlap: replace\nwatch: in/*", "overlap", "would kill"),
    ("active: {from: 2030-02-01, until: 2030-01-01}", "active", "ends before it starts"),
    ("except: 24.12.2030", "except", "write YYYY-MM-DD"),
    ("except: Mon..Sun", "except", "whole week"),
    ("timout: 5m", "timout", "did you mean timeout?"),
    ("Timeout: 5m", "Timeout", "did you mean timeout?"),
    ("cron: x", "cron", "did you mean schedule?"),
    ("params: {DB: {required: true}}", "params.DB", "a scheduled fire has no value"),
    ("params: {DB: {required: true, default: a}}", "params.DB.required", "keep one"),
    ("params: {DB: {default: c, choices: [a, b]}}", "params.DB.default", "one of a, b"),
    ("params: {DB: {default: a1, pattern: '[a-z]+'}}", "params.DB.default", "must match"),
    ("params: {DB: {choices: [a, b]}}", "params.DB", "needs a `default`"),
    ("params: {DB: {default: a, pattern: '(a'}}", "params.DB.pattern", "not a regular expression"),
    ("params: {DB: {default: a, pattern: '(?=a)a'}}", "params.DB.pattern", "look ahead"),
    ("params: {DB: {defualt: a}}", "params.DB.defualt", "did you mean default?"),
    ("params: {NGN_DATE: a}", "params.NGN_DATE", "begins with NGN_"),
    ("params: {DB: a}\nenv: {DB: b}", "params.DB", "is in env too"),
    ("memory: 1G", "memory", "goes under limits"),
    ("timeout: 30", "timeout", "30 has no unit; write 30s or 30m"),
    ("timeout: 0s", "timeout", "must be from"),
    ("timeout:", "timeout", "has no value"),
    ("limits: {memory: 512}", "limits.memory", "write 512M"),
    ("limits: {cpu: 0.5}", "limits.cpu", "50%"),
    ("retry: {breaker: {after: 2, maxSkip: 4}}", "retry.breaker.maxSkip", "did you mean max_skip?"),
    ("retry: {delay: 5s}", "retry.delay", "attempts"),
    ("retry: {attempts: 2, resume: true}", "retry.resume", "only for a task with steps"),
    ("steps: []", "steps", "empty list"),
    ("steps: [make]", "steps", "needs a mapping of name, command"),
    ("steps: [{command: x}]", "steps", "needs `name`"),
    ("steps: [{name: a, command: x}, {name: a, command: y}]", "steps.name", "earlier step's"),
    ("steps: [{name: finally, command: x}]", "steps.name", "choose another name"),
    ("steps: [{name: a, command: x, ouptut: A}]", "steps.ouptut", "did you mean output?"),
    ("steps: [{name: a, command: x, user: nosuch}]", "steps.user", "nosuch"),
    ("steps: [{name: a, command: x, output: a-b}]", "steps.output", "variable's name"),
    ("steps: [{name: a, command: x, output: PATH}]", "steps.output", "already has a meaning"),
    ("steps: [{name: a, command: x, output: BASH_ENV}]", "steps.output", "already has a meaning"),
    ("steps: [{name: a, command: x, output: A}]\nenv: {A: b}", "steps.output", "is in env too"),
    (
        "steps: [{name: a, command: x, output: A}, {name: b, command: x, secrets: {A: /a}}]",
        "steps.output",
        "is in the secrets of b too",
    ),
    (
        "steps: [{name: a, command: x, output: A}, {name: b, command: x, output: A}]",
        "steps.output",
        "is the output of a too",
    ),
    ("finally: {command: x, env: {A: b}}\nsecrets: {A: /a}", "finally.env.A", "in secrets too"),
    ("finally: {command: x, timeout: none}", "finally.timeout", "duration"),
    ("overlap: replce", "overlap", "did you mean replace?"),
    ("key: 123", "key", "run's number"),
    (f"key: {'k' * 101}", "key", "over 100"),
    ('key: "a\\e[2J"', "key", "invisible"),
    ('key: "@schedule"', "key", "meaning of its own"),
    ('timing: "61 * * * *"', "timing", "61"),
    ("timezone: Europe/Berln", "timezone", "Berl"),
    ("timezone: Asia/Tokyo\nevery: 1d", "timezone", "no effect"),
    ("grace: 1h\nevery: {interval: 1m, from: end}", "grace", "fixed time"),
    ("shell: /bin/sh", "shell", "a list needs no shell"),
    ("python: /v/py", "python", "only for a .py target"),
    ("preload: requests", "preload", "only for Python task files"),
    ("preload: shop/setup.py", "preload", "as `import` names them"),
    ("budget: 1m", "budget", "use timeout"),
    (f"success_codes: [3]\n{API}", "success_codes", "only for a command"),
    (f"stdin: x\n{API}", "stdin", "body"),
    (f"sandbox: strict\n{API}", "sandbox", "network: true"),
    ("allow_setuid: true\nsandbox: system", "allow_setuid", "sandbox"),
    ("lock_wait: 1m", "lock_wait", "exclusive"),
    ("ionice: 8", "ionice", "or idle"),
    ("sandbox: {protect: clok}", "sandbox.protect", "did you mean clock"),
    ("sandbox: {protect: tmp, network: no}", "sandbox.network", "name network there"),
    ("after: []", "after", "empty list"),
    ("notify: {to: opps}", "notify.to", "not a channel"),
    ("notify: {failures: 2}", "notify", "needs `to`"),
    ("target: {type: api}", "target", "needs `url`"),
    ("target: {type: api, url: 'ftp://x'}", "target.url", "not a URL"),
    ("target: {type: api, url: 'http://x/${T}'}", "target", "not in secrets"),
    (
        'target: {type: api, url: "http://x", headers: {A: "a\\r\\nB: c"}}',
        "target.headers.A",
        "one",
    ),
    ('command: "a\\0b"', "command", "NUL"),
    ("command: []", "command", "is empty"),
    (f"command: {'x' * 140_000}", "command", "is over"),
    ("env: {1A: x}", "env", "no digit first"),
    ("env: {HOSTS: a,b}", "env", "quote a value that has ,"),
    ("env: {NGN_RUN_ID: 1}", "env.NGN_RUN_ID", "set for each run"),
    ("secrets: {A: /a}\nenv: {A: b}", "secrets.A", "in env too"),
    ("umask: 089", "umask", "octal"),
    ("user: no-such-user", "user", "there is no user"),
    ("group: no-such-group", "group", "there is no group"),
]


def short(value):
    return value[:30] if isinstance(value, str) else ""


@pytest.mark.parametrize(("text", "name", "value"), GOOD, ids=short)
def test_a_field_gives_its_value(task, text, name, value):
    assert getattr(task(with_base(text), settings=SETTINGS), name) == value


@pytest.mark.parametrize(("text", "field", "message"), BAD, ids=short)
def test_a_bad_value_is_named_with_its_line_and_fix(problem, text, field, message):
    found = problem("# first\n" + with_base(text), settings=SETTINGS)
    assert (os.path.basename(found.file), found.line, found.field) == ("job.yaml", 2, field)
    assert message in found.message


def test_the_examples_above_reach_every_field():
    tried = {line.partition(":")[0] for text, *_ in GOOD + BAD for line in text.split("\n")}
    assert tried >= FIELDS.keys()


def test_each_fault_of_a_task_is_reported_at_once(load):
    _, problems = load("evry: 1m\ncommand: x\nlimits:\n  tasks: 2\n  memory: lots\n")
    assert [(p.line, p.field) for p in problems] == [(1, "evry"), (5, "limits.memory")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: x", "schedule: is missing"),
        ("every: 1m", "command: is missing"),
        ('every: 1m\nschedule: "@daily"\ncommand: x', ":2: schedule: cannot go with every"),
        ('timing: "@daily"\nschedule: "@daily"\ncommand: x', "same as timing on line 1"),
        (f"every: 1m\ncommand: x\n{API}", ":3: target: cannot go with command"),
        (f"every: 1m\n{HANDLER}", "needs `handlers"),
    ],
)
def test_a_task_has_one_timing_and_one_target(problem, text, message):
    assert message in str(problem(text))


def test_relative_paths_count_from_the_project(task, tmp_path):
    loaded = task(with_base("cwd: data\nenv_file: e\nsecrets: {T: s/t}"))
    assert (loaded.cwd, loaded.env_file) == (f"{tmp_path}/data", (f"{tmp_path}/e",))
    assert loaded.secrets == (("T", f"{tmp_path}/s/t"),)
    boxed = task(with_base("sandbox: {writable: out, readable: [~/in, /srv]}")).sandbox
    assert boxed == Sandbox(True, (f"{tmp_path}/out",), (os.path.expanduser("~/in"), "/srv"))


def test_a_python_script_that_is_not_executable_gets_an_interpreter(task, tmp_path):
    (tmp_path / "job.py").touch()
    text = with_base("target: {type: file, path: job.py}")
    assert task(text).target.argv == ("python3", "job.py")
    (tmp_path / "job.py").chmod(0o755)
    assert task(text).target.argv == ("job.py",)


def test_only_root_may_name_another_user_in_a_project(problem, task, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert "whoever starts it" in problem(with_base("user: root")).message
    assert problem(with_base("nice: -1")).field == "nice"
    assert task(with_base("user: nobody")).user is None


def test_defaults_fill_in_and_join_mappings(task):
    defaults = """
        channels: {ops: {command: cat}}
        defaults:
          timeout: 1h
          every: 1d
          budget: 1m
          retry: 2
          limits: {memory: 1G, tasks: 5}
          notify: {to: ops}
    """
    text = with_base("retry: 0\nlimits: {tasks: 7}\nnotify: {failures: 3}")
    loaded = task(text, settings=defaults)
    assert (loaded.timeout, loaded.retry, loaded.budget) == (3_600_000, Retry(1), None)
    assert loaded.timing.expression == "0 1 * * *"
    assert (loaded.limits, loaded.notify) == (Limits(1 << 30, tasks=7), Notify(("ops",), 3))
    shown = json.loads(loaded.redacted_fields)
    assert shown["timeout"][1].startswith("defaults in ")
    assert shown["timeout"][1].endswith("ngn.yaml:4")
    assert not {"every", "budget"} & shown.keys()
    opted_out = task(with_base("notify: none\nlimits: {memory: none}"), settings=defaults)
    assert (opted_out.notify, opted_out.limits.memory) == (Notify(to=()), None)


def test_a_default_sandbox_is_never_dropped_in_silence(problem):
    found = problem(with_base("allow_setuid: true"), settings="defaults: {sandbox: system}")
    assert found.field == "allow_setuid"


def test_in_a_row_a_bare_number_is_milliseconds_and_null_is_unset():
    row = {"key": "k", "every": 1500, "command": "x", "timeout": "30000", "timezone": None}
    loaded = build_task(row, Origin("", "row"))
    assert (loaded.timing, loaded.timeout, loaded.timezone) == (
        IntervalTrigger(1500),
        30_000,
        "UTC",
    )


def test_the_history_gets_no_secret(task):
    command = task(
        with_base(
            "command: psql postgresql://u:hunter2@db/x 'postgres://db/x?password=hunter2'\n"
            "env: {A: hunter2}\nstdin: hunter2\nping: https://example.com/hunter2"
        ),
        settings="defaults: {env: {B: hunter2}}",
    )
    api = task(
        with_base(
            "target: {type: api, url: 'https://u:hun\"ter2@x@example.com/', body: hunter2,"
            " headers: {Authorization: hunter2}}"
        )
    )
    assert "ter2" not in command.redacted_fields + api.redacted_fields
    assert json.loads(api.redacted_fields)["target"][0]["url"] == "https://u:(hidden)@example.com/"


@pytest.mark.parametrize("part", ["body: '{}'", "headers: {{A: '{}'}}"])
def test_each_hidden_value_has_its_own_checksum_even_one_that_looks_hidden(task, part):
    targets = [
        f"target: {{type: api, url: '${{URL}}', {part.format(value)}}}\nsecrets: {{URL: /url}}"
        for value in ("(hidden)", "one", "two")
    ]
    checksums = {dict(task(with_base(target)).hidden_checksums)["target"] for target in targets}
    assert len(checksums) == len(targets)


@pytest.mark.parametrize(
    "text",
    [
        "env: [A=hunter2]",
        "env: {A=hunter2}",
        "env: {A: x,hunter2}",
        "env:\n  A: *hunter2",
        "env:\n  A: !hunter2",
        "env:\n  A: 'hunter2",
        "env:\n  A: hunter2: x",
        "env: A=hunter2",
        'stdin: "hunter2\\0"',
        "ping: htp://x/hunter2",
        "target: {type: api, url: 'http://u:hunter2@x:port/'}",
        "target: {type: api, url: 'http://x', headers: {Bearer hunter2}}",
        "target: {type: api, url: 'http://x', headers: {A: hunter2é}}",
        "target: {type: api, url: 'http://x', body: {token: hunter2}}",
    ],
)
def test_an_error_quotes_no_secret(problem, text):
    assert "hunter2" not in str(problem(with_base(text)))


def test_the_schema_agrees_with_the_loader():
    jsonschema.Draft7Validator.check_schema(json_schema())
    validator = jsonschema.Draft7Validator(json_schema())
    for text, *_ in GOOD:
        if not any(word in text for word in ("Manual", "~, $X", "description: no")):
            validator.validate(yaml.safe_load(with_base(text)))
    for text in (
        "timout: 5m",
        "timeout: 30",
        "overlap: x",
        "limits: {x: 1}",
        "every: 1m\nafter: a",
    ):
        assert not validator.is_valid(yaml.safe_load(with_base(text))), text


def test_any_value_gives_a_task_or_a_problem_and_survives_packing():
    dice = random.Random(7)
    names = [*FIELDS, "type", "path", "url", "to", "memory", "attempts", "interval", "A", ""]
    atoms = [None, True, 0, 5, -1, 10**30, 1.5, float("nan"), "", "x", "5s", "1G", "none", "file"]
    atoms += ["api", "http://x/", "/a", "\ud800", "\0", "²", "@daily", "* * * * *", b"x", {1}]

    def value(depth):
        roll = dice.random() if depth else 1
        if roll < 0.3:
            return {dice.choice(names): value(depth - 1) for _ in range(dice.randrange(3))}
        if roll < 0.4:
            return [value(depth - 1) for _ in range(dice.randrange(3))]
        return dice.choice(atoms)

    built = 0
    for _ in range(8000):
        fields = {"key": "k", "every": "1m", "command": "x", dice.choice(names): value(2)}
        try:
            loaded = build_task(fields, Origin("", "row"))
        except DefinitionError as error:
            str(error).encode()
            continue
        built += 1
        again = Definition.unpack(Definition(fields).pack())
        assert build_task(again.fields, Origin("", "row")) == loaded
    assert built > 300


def test_a_cached_value_is_not_taken_for_one_that_only_compares_equal():
    def build(handwritten=False, **fields):
        fields |= {"key": "a", "schedule": "@daily", "command": "x"}
        return build_task(fields, Origin("s", "f"), handwritten=handwritten)

    assert (build(timeout="30").timeout, build(retry=1).retry.attempts) == (30, 2)
    for wrong in ({"timeout": "30", "handwritten": True}, {"retry": True}):
        with pytest.raises(DefinitionError):
            build(**wrong)
