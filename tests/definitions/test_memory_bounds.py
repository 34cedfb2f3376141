"""No file that is within the limits on size can make the scheduler take much memory."""

import subprocess
import sys

import pytest

MAX_PEAK_MB = 130

LOAD = """
import re, sys
from ngnd.core import locations
from ngnd.sources.check import check
from ngnd.sources.settings_file import load_settings
tasks, problems = check(load_settings(locations.project(sys.argv[1])))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], problems[0].message)
"""


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lines.py", "a\n" * 254_000, "over 60,000 tokens"),
        ("format.py", 'f"' + "{a}" * 170_000 + '"', "over 60,000 tokens"),
        ("at-the-limit.py", "a\n" * 29_990 + "timing = 1", "is missing"),
        ("most-lines.py", "a\n" * 55_000 + "timing = 1", "is missing"),
        ("most-calls.py", "f()\n" * 30_400 + "timing = 1", "is missing"),
        ("most-lists.py", "[[[[[[a]]]]]]," * 9800 + "\ntiming = 1", "is missing"),
        ("slices.py", "a[" + ":," * 170_000 + "]", "over 60,000 tokens"),
        ("mappings.yaml", "[" + "{}, " * 350_000 + "]", "over 150,000 mappings"),
        ("aliases.yaml", "[&a {}, " + "*a, " * 350_000 + "]", "over 150,000 mappings"),
        ("at-the-limit.yaml", "- {}\n" * 150_000, "over 10,000 faults"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_of_very_many_small_things_is_refused_cheaply(tmp_path, name, text, message):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / name).write_text(text)
    output = subprocess.check_output([sys.executable, "-c", LOAD, tmp_path], text=True)
    peak_kb, first_problem = output.split(maxsplit=1)
    assert message in first_problem
    assert int(peak_kb) < MAX_PEAK_MB * 1024


FUNCTION = """
def price_of_{0}(order, rates, discount=0.{0}):
    total = sum(line.count * rates[line.kind] for line in order.lines)
    if total > {0} and not order.is_exempt:
        log.info(f"order {{order.id}} is over the limit", extra={{"total": total}})
        return round(total * (1 - discount), 2)
    return total
"""


def test_ordinary_code_of_the_largest_size_loads(task):
    functions = "".join(FUNCTION.format(number) for number in range(1000, 2675))
    code = f'timing = "@daily"\n{functions}\ndef task(ctx): pass\n'
    assert 500 << 10 < len(code) <= 512 << 10
    assert task(code, name="job.py").key == "job"


def test_a_large_task_file_with_few_tokens_loads(task):
    code = f'timing = "@daily"\nDATA = "{"a, " * 150_000}"\ndef task(ctx): pass\n'
    assert task(code, name="job.py").key == "job"
