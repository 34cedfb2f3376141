"""The rules for delegates' requests, and the queries that they may make."""

import asyncio
import contextlib
import json
import pickle
import random
from types import SimpleNamespace

import pytest

from ngnd.api import history_reader, messages
from ngnd.api.caller import Caller
from ngnd.api.delegate_texts import DelegateTexts
from ngnd.api.delegation import DelegateRules, Grants
from ngnd.api.granted_history import GrantedHistory
from ngnd.api.wire import ControlRequest
from ngnd.core.access import Access
from ngnd.core.chains import Blocker
from ngnd.core.problem import RefusedError
from ngnd.core.run import lock_held
from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.words import skip_explanation
from tests.support import histories

PRINCIPALS = frozenset({"u1234"})
OPEN_TO_DELEGATES = {"trigger", "rerun", "kill", "pause", "resume", "ack"}
OPEN_TO_DELEGATES |= {"chain_status", "read_history"}


def check(request, task_count=1):
    access = Access(viewers=PRINCIPALS, runners=PRINCIPALS)
    tasks = {
        key: Task(key=key, timing=ManualTrigger(), target=FileTarget(()), access=access)
        for key in (f"job{number}" for number in range(task_count))
    }
    grants = Grants()
    for task in tasks.values():
        grants.defined(task)
    rules = DelegateRules(SimpleNamespace(task=tasks.get), grants)
    asyncio.run(rules.check(request, Caller(1234, PRINCIPALS, "deploy")))


@pytest.mark.parametrize(
    "kind", [each for each in ControlRequest.__subclasses__() if each.OP not in OPEN_TO_DELEGATES]
)
def test_a_request_without_a_rule_is_roots_alone(kind):
    with pytest.raises(RefusedError, match="only root"):
        check(kind.__new__(kind))


@pytest.mark.parametrize("field", [{"env": {"PATH": "/tmp"}}, {"env": {}}, {"cause": "once"}])
def test_a_delegate_passes_in_nothing_but_parameters(field):
    check(messages.TriggerRequest(task="job0"))
    with pytest.raises(RefusedError, match="only root may use"):
        check(messages.TriggerRequest(task="job0", **field))


def test_one_request_acts_on_a_bounded_number_of_tasks():
    check(messages.PauseRequest(task="job*"), task_count=200)
    with pytest.raises(RefusedError, match="over 200 tasks"):
        check(messages.PauseRequest(task="job*"), task_count=201)


def history_with(path, busy_runs):
    """Three runs of a granted task, and then many of another."""
    with contextlib.closing(histories.create(path)) as db:
        db.executescript(f"""
            INSERT INTO tasks (key, defined, file) VALUES ('mine', 1, 'f'), ('other', 1, 'f');
            INSERT INTO _grants (task, viewers) VALUES ('mine', ' u1234 '), ('other', ' u12345 ');
            INSERT INTO kvs VALUES ('mine', 'k', 'v', 0);
            WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {busy_runs})
            INSERT INTO task_runs (task, status, scheduled_for)
            SELECT iif(i < 4, 'mine', 'other'), 'success', i FROM n;
            INSERT INTO logs (task_run_id, seq, status, stream, value, created_at)
            SELECT id, 0, 'info', 'stdout', task, 0 FROM task_runs;
        """)
    return str(path)


def ask(path, name, *arguments, **options):
    query = json.dumps([name, arguments, options]).encode()
    return pickle.loads(history_reader.answer(query, path, PRINCIPALS, ()))


def test_no_table_has_a_row_of_another_task(tmp_path):
    with contextlib.closing(GrantedHistory(history_with(tmp_path / "h", 9), PRINCIPALS)) as history:
        tables = history.select("SELECT name FROM main.sqlite_master WHERE type = 'table'")
        rows = {each["name"]: history.select(f"SELECT * FROM {each['name']}") for each in tables}
    counts = {table: len(found) for table, found in rows.items() if found}
    assert counts == {"tasks": 1, "task_runs": 3, "logs": 3}
    assert "other" not in str(rows)


def test_a_delegate_can_send_no_sql(tmp_path):
    path, sql = history_with(tmp_path / "h", 9), "(SELECT max(key) FROM main.tasks)"
    assert ask(path, "task_values", ["key"]) == ([("mine",)], None)
    assert ask(path, "logs", 9) == ([], None)
    for value, error in (
        ask(path, "select", f"SELECT {sql}"),
        ask(path, "task_values", [sql]),
        ask(path, "task_values", names=[sql]),
        ask(path, "runs", columns=sql),
    ):
        assert (value, error) == (None, "only root and the group adm may read that")
    assert "cannot read this query" in ask(path, "run", "text")[1]


def test_a_query_is_cut_off_at_its_time_limit(tmp_path, monkeypatch):
    path = history_with(tmp_path / "h", 9000)
    monkeypatch.setattr(history_reader, "QUERY_TIMEOUT_S", 0)
    assert "takes over 0s" in ask(path, "runs", since=1)[1]


def test_other_tasks_runs_do_not_slow_a_delegates_queries(tmp_path):
    def steps(busy_runs):
        path, counted = history_with(tmp_path / str(busy_runs), busy_runs), []
        with contextlib.closing(GrantedHistory(path, PRINCIPALS)) as history:
            for db in history.connections():
                db.set_progress_handler(lambda: counted.append(1), 1)
            assert [run["id"] for run in history.runs()] == [3, 2, 1]
            assert len(history.attempts(history.latest_started("mine"))) == 1
            assert (history.open_runs(), history.running_counts()) == ([], {})
            assert len(history.log_tail(3, 5)) == 1
        return len(counted)

    assert steps(5000) == steps(50)


def test_no_explanation_names_a_hidden_task_whatever_its_key():
    chooser = random.Random(1)
    texts = DelegateTexts(lambda key: key == "mine", lambda key, file: [])
    pieces = ["mine", '"', " failed", " did not run", ", ", " is held", ": ", "after "]
    for _ in range(3000):
        parts = [*chooser.choices(pieces, k=chooser.randrange(4)), "SECRET"]
        chooser.shuffle(parts)
        key = "".join(parts)
        blocker = Blocker(key, 7, chooser.choice([None, lock_held("db")]))
        for reason, detail in (
            (blocker.follower_skip_reason, blocker.follower_detail),
            (lock_held("db"), f"by {key}, run 7"),
            (None, f"{lock_held('db')} by {key}, run 7"),
        ):
            shown = [texts.explanation(reason), texts.detail(reason, detail)]
            shown += [texts.explanation(skip_explanation(reason, detail))]
            assert "SECRET" not in str(shown)
            assert "run 7" not in str(shown)
        assert "SECRET" not in texts.schedule(f"after mine, {key}")
