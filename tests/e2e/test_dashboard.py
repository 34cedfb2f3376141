"""The installed dashboard, on Debian's own Flask and waitress."""

import json

# Starts ngn ui, and reports a run's page and the answer to Run again.
VISIT = """
import json, subprocess, sys, urllib.error, urllib.request

ui = subprocess.Popen(["ngn", "ui", "--port", "0"], stdout=subprocess.PIPE, text=True)
try:
    link = ui.stdout.readline().strip()
    visit = urllib.request.build_opener(urllib.request.HTTPCookieProcessor()).open
    root = visit(link).url
    for path in ("tasks", "task?key=job", "task/versions?key=job", "runs", "logs", "sql"):
        visit(root + path)
    page = visit(f"{root}runs/{sys.argv[1]}").read().decode()
    origin = {"Origin": link.partition("/?")[0]}
    try:
        status = visit(urllib.request.Request(root + "trigger", b"task=job", origin)).status
    except urllib.error.HTTPError as refusal:
        status = refusal.code
    print(json.dumps([page, status]))
finally:
    ui.terminate()
"""


def test_adm_may_look_and_only_root_may_act(box):
    box.sh("id auditor || useradd -G adm auditor")
    box.define("job", command="echo $((6 * 7)) rows")
    run = box.trigger("job")

    for user, acts, runs in (("auditor", False, 1), ("root", True, 2)):
        answer = box.sh(f"cd / && runuser -u {user} -- python3 - {run['id']}", stdin=VISIT)
        page, status = json.loads(answer)
        assert "42 rows" in page
        assert "Scheduler up" in page
        assert ("Run again" in page, status) == (acts, 200 if acts else 409)
        assert len(box.runs("job")) == runs
