"""Under a real systemd."""

PROGRAM = """
import time
from ngnd import Schedule

events = []
row = {"key": "inner", "every": "1s", "timeout": "2s",
       "command": "cat /proc/self/cgroup; setsid sleep 777 & wait"}
with Schedule().source(lambda: [row]).task(dict).hook(events.append).background():
    while not events:
        time.sleep(0.1)
print(events[0].reason, events[0].raw)
"""

JOBS = """
from ngnd import Registry
registry = Registry("where", lambda: open("/proc/self/cgroup").read())
"""


def test_an_embedded_command_gets_a_scope_and_is_killed_whole(box):
    box.write("/srv/test/program.py", PROGRAM)
    said = box.sh("python3 /srv/test/program.py; pgrep -ax sleep || true")
    assert said.startswith("timeout") and "/ngn-inner-1.scope/" in said and "777" not in said


def test_a_handler_under_the_service_gets_a_scope(box):
    box.write("/etc/ngn.d/_jobs.py", JOBS)
    box.write("/etc/ngn.yaml", "handlers: _jobs:registry\n")
    box.define("where", schedule="@manual", target={"type": "handler", "key": "where"})
    run = box.trigger("where")
    assert run["status"] == "success" and run["unit"] in run["result"]
