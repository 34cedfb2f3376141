"""For each promise of a sandbox, a job can do the thing without it, and cannot with it."""

SERVERS = """
import socket, signal

held = [socket.create_server(("127.0.0.1", 8124)), socket.socket(socket.AF_UNIX)]
held[1].bind("/run/sample/socket")
held[1].listen()
signal.pause()
"""

SETUP = """
install -d -o ngn /usr/local/sample /etc/sample /boot/sample /var/sample /run/sample /home/sample
echo text | tee /home/sample/file /run/sample/file /tmp/sample /var/tmp/sample /var/sample/file
rm -f /run/sample/socket
systemd-run --slice=ngn.slice --uid=ngn python3 /srv/test/servers.py
"""


def connect(family, address):
    return f"python3 -c 'from socket import *; socket({family}).connect({address})'"


ACTS = {
    "write /usr": "touch /usr/local/sample/new",
    "write /etc": "touch /etc/sample/new",
    "write /boot": "touch /boot/sample/new",
    "write /var": "touch /var/sample/new",
    "write /home": "touch /home/sample/new",
    "read /home": "cat /home/sample/file",
    "read /run": "cat /run/sample/file",
    "read /tmp": "cat /tmp/sample",
    "read /var/tmp": "cat /var/tmp/sample",
    "see processes": "pgrep -f 'server[s].py'",
    "network": connect("AF_INET", '("127.0.0.1", 8124)'),
    "socket in /run": connect("AF_UNIX", '"/run/sample/socket"'),
    "read /var": "cat /var/sample/file",
    "own /tmp": "mktemp",
    "own data": "touch /var/lib/ngn-data/ngn/new",
}
ALWAYS = {"read /var", "own /tmp", "own data"}


def possible(box, **fields):
    script = "\n".join(
        f"if {act} >/dev/null 2>&1; then echo '{name}'; fi" for name, act in ACTS.items()
    )
    box.write("/srv/test/acts", script)
    box.define("acts", command=["sh", "/srv/test/acts"], **fields)
    run = box.trigger("acts")
    assert run["status"] == "success", run
    return set(box.logs(run))


def test_each_form_forbids_what_it_says_and_no_more(box):
    box.write("/srv/test/servers.py", SERVERS)
    box.sh(SETUP)
    box.wait_until("test -S /run/sample/socket")

    assert possible(box, sandbox="strict") == ALWAYS
    assert possible(box) == ACTS.keys()
    system = {"write /usr", "write /etc", "write /boot", "read /tmp", "read /var/tmp"}
    assert possible(box, sandbox="system") == ACTS.keys() - system
    assert possible(box, sandbox={"network": True}) == ALWAYS | {"network"}
    opened = {"writable": ["/var/sample"], "readable": ["/home/sample"]}
    assert possible(box, sandbox=opened) == ALWAYS | {"write /var", "read /home"}


def test_a_sandboxed_job_gets_term_and_keeps_its_exit_code(box):
    box.define("exits", command="exit 7", sandbox="strict")
    tidy = "trap 'echo tidied; exit 3' TERM; sleep 600 & wait"
    box.define("tidies", command=tidy, sandbox="strict", timeout="3s")
    box.define("missing", command=["/no/such/program"], sandbox="strict")

    assert box.trigger("exits")["exit_code"] == 7
    run = box.trigger("tidies")
    assert (run["reason"], run["exit_code"]) == ("timeout", 3)
    assert "tidied" in box.logs(run)
    assert box.trigger("missing")["reason"] == "spawn"


def test_a_python_task_has_its_context_in_a_strict_sandbox(box):
    box.write("helper.py", "ANSWER = 42\n")
    box.write(
        "boxed.py",
        """
        import helper

        timing = "@manual"
        ngn = {"sandbox": "strict"}

        def task(ctx):
            ctx.sqlite.execute("CREATE TABLE seen (run)")
            with ctx.lock("sample"):
                ctx.kv.set("answer", str(helper.ANSWER))
            return ctx.kv.get("answer")
        """,
    )
    run = box.trigger("boxed")
    assert (run["status"], run["result"]) == ("success", '"42"'), box.logs(run)
