import pytest

from ngnd.core.task import Limits, Retry

TASK = "def task(ctx): pass\n"


def test_exports_are_read_without_running_the_file(task, tmp_path):
    loaded = task(
        f"""
        open("{tmp_path}/ran", "w")
        timing: str = "*/5 * * * *"
        overlap = "allow"
        retry = {{"attempts": 3, "delay": "30s"}}
        exclusive = ("a", "b")
        budget = "2m"
        user = key = "the script's own"
        ngn = {{"limits": {{"memory": "200M"}}, "nice": +5, "python": "/v/py"}}

        async def task(ctx):
            timing = ctx.timing
        """,
        "job.py",
    )
    assert not (tmp_path / "ran").exists()
    assert (loaded.key, loaded.user, loaded.overlap) == ("job", None, "allow")
    assert (loaded.retry, loaded.exclusive) == (Retry(3, 30_000), ("a", "b"))
    assert (loaded.limits, loaded.budget, loaded.nice) == (Limits(200 << 20), 120_000, 5)
    assert loaded.target.code == (tmp_path / "tasks/job.py").read_text()


@pytest.mark.parametrize(
    "code",
    [
        "# nothing yet\n",
        "retry = make()\n",
        "from celery import task\n",
        "class A:\n  def task(self): pass\n",
    ],
)
def test_a_helper_module_is_ignored(load, code):
    assert load(code, "helper.py") == ([], [])


@pytest.mark.parametrize(
    "code",
    [
        'timing = "@daily"\nfrom helper import work as task\n',
        f'from tenacity import retry\ntiming = "@daily"\n{TASK}',
        f'timing = "@daily"\nprint([retry for retry in "ab"])\n{TASK}',
        f'ngn = {{"every": "1m"}}\n{TASK}',
        f'timing = "@daily"\r\n{TASK}'.encode("utf-8-sig"),
        f'# coding: latin-1\ntiming = "@daily"  # é\n{TASK}'.encode("latin-1"),
    ],
)
def test_other_ways_to_write_a_task(task, code):
    assert task(code, "job.py").key == "job"


@pytest.mark.parametrize(
    ("code", "line", "message"),
    [
        ("", None, "is empty"),
        (TASK, 1, "timing: is missing"),
        ('timing = "@daily"\n', 1, "task: is missing"),
        (f"{TASK}timing = get()\n", 2, "timing: is not a literal"),
        (f'{TASK}ngn = {{\n"env": {{"A": secret}}}}\n', 3, "ngn: is not a literal"),
        (f'{TASK}if x:\n  timing = "@daily"\n', 3, "set it once, unindented"),
        (f'{TASK}ngn = {{"every": "1m"}}\nngn["nice"] = 1\n', 3, "set it once"),
        (f'{TASK}timing = "@daily"\ntiming = "@hourly"\n', 3, "on lines 2 and 3"),
        (f'{TASK}timing = "@daily"\nretry = 1\nngn = {{"retry": 2}}\n', 4, "on lines 3 and 4"),
        (f'{TASK}timing = "@daily"\nbudget = 30\n', 3, "30 has no unit"),
        (f'{TASK}timing = "@daily"\nngn = {{"timeout": None}}\n', 3, "has no value"),
        (f'{TASK}timing = "@daily"\nngn = {{"command": "x"}}\n', 3, "its own target"),
        (f'{TASK}timing = "@daily"\nngn = {{"description": "\\ud800"}}\n', 3, "Unicode"),
        (f"{TASK}ngn = [1]\n", 2, "must be a dict"),
        (f"{TASK}def broken(:\n", 2, "not valid Python"),
        (f"{TASK}x = {'(' * 5000}\n", 2, "not valid Python"),
        (f"{TASK}x = {'-' * 50_000}1\n", None, "not valid Python"),
        (f"{TASK}\n\n# é\n".encode("latin-1"), None, "UTF-8"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_fault_is_named(problem, code, line, message):
    found = problem(code, "job.py")
    assert (found.line, message in str(found)) == (line, True), found


def test_the_code_in_the_history_keeps_its_lines_and_loses_its_secrets(task):
    code = '''
        timing = "@daily"
        ngn = {"description": "é", "env": {"A": "hunter2", "B": """hunter2
        hunter2"""}, "stdin": ("hunter2"
            "hunter2"), "ping": "https://example.com/hunter2"}
        URL = "postgresql://app:hunter2@db/shop"
        def task(ctx): pass
    '''
    target = task(code, "job.py").target
    assert "hunter2" in target.code
    assert "hunter2" not in target.redacted_code
    assert target.redacted_code.split("\n")[5:] == target.code.split("\n")[5:]
    assert '"env": {"A": "(hidden)", "B": "(hidden)"' in target.redacted_code


def test_a_readable_disable_applies_beside_a_non_literal(watched):
    watched.write("tasks/job.py", f'timing = "@daily"\n{TASK}')
    watched.start()
    watched.write("tasks/job.py", f'timing = get()\nngn = {{"enabled": False}}\n{TASK}')
    watched.wait_problem("not a literal")
    assert not watched.tasks["job"].enabled
