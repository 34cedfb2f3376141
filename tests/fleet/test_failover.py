"""Real daemons while PostgreSQL hangs, stops, or fails over to a standby."""

import itertools
import random
import socket
import time
from collections import Counter

from tests.support import SOAK, postgres, wait_for
from tests.support.fleet import FleetHost, at, on_a_loop, task
from tests.support.project import report
from tests.support.proxy import Proxy

NOTE = 'echo $NGN_TASK $NGN_SCHEDULED_FOR >> "$NOTES"'


def with_ports(url, *ports):
    user, _, rest = url.partition("@")
    servers = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"{user}@{servers}/{rest.partition('/')[2]}"


@on_a_loop
async def test_a_server_that_accepts_and_never_answers_is_passed_over():
    server = postgres.shared()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = with_ports(server.database(), mute.getsockname()[1], server.port)
        host = FleetHost(url, "a", timeout_s=5, reconnect_grace_s=2)
        assert await host.claim(task(), at(0)) == "won"


def test_fires_wait_for_the_database_by_their_grace_and_catch_up(hosts):
    with postgres.Postgres() as server:
        url = server.database()
        hosts.define({"key": "all", "every": "1s", "catch_up": "all", "command": NOTE})
        a, b = hosts.start("a", url), hosts.start("b", url)
        wait_for(lambda: hosts.notes("all"))
        server.stop(crash=True)
        stopped_at = time.monotonic()
        when = time.strftime("%FT%TZ", time.gmtime(time.time() + 4))
        dated = [
            {"key": "patient", "grace": "10m", "catch_up": "none"},
            {"key": "hasty", "grace": "1s", "catch_up": "none"},
        ]
        for host, each in itertools.product((a, b), dated):
            fields = "".join(f"{name}: {value}\n" for name, value in each.items())
            host.write(f"tasks/{each['key']}.yaml", f"{fields}at: '{when}'\ncommand: {NOTE}")
        wait_for(lambda: a.runs("hasty", "skipped") and b.runs("hasty", "skipped"))
        assert "coordinator cannot be reached" in a.runs("patient", "pending")[0]["detail"]
        assert "only this host's runs" in a.ngn("runs").stderr
        time.sleep(max(0, stopped_at + 23 - time.monotonic()) if SOAK else 0)
        server.start()
        back_at = time.time() * 1000
        wait_for(lambda: hosts.notes("patient"), "the fire that had time")
        wait_for(lambda: int(hosts.notes("all")[-1][0]) > back_at, "the catching up", 90)
        times = sorted(int(fire) for (fire,) in hosts.notes("all") if int(fire) < back_at)
        assert times == list(range(times[0], times[-1] + 1, 1000))
        assert len(hosts.notes("patient")) == 1 and not hosts.notes("hasty")
        wait_for(lambda: report(a, "runs", "hasty", "--fleet", "--status", "skipped"))


COUNT = """
note("start", ctx.meta.key, os.environ["NGN_SCHEDULED_FOR"], os.environ["WHO"])
with ctx.lock(ctx.meta.key):
    count = int(ctx.kv.get("count", "0")) + 1
    ctx.kv.set("count", str(count))
    note("stored", ctx.meta.key, count)
print("fire", os.environ["NGN_SCHEDULED_FOR"])
return count
"""


def test_three_hosts_through_kills_a_cut_link_and_a_failover(hosts):
    keys, runs_per_stage, rounds = (["x", "y", "z"], 20, 4) if SOAK else (["x"], 3, 1)
    for key in keys:
        hosts.define_python(key, COUNT, 'timing = "* * * * * *"\noverlap = "allow"')
    chance = random.Random(5)

    def work_goes_on(name=None):
        stored, started = len(hosts.notes("stored")), len(hosts.notes("start"))
        wait_for(lambda: len(hosts.notes("stored")) >= stored + runs_per_stage, "more writes", 120)
        wait_for(
            lambda: any(name in (None, n[-1]) for n in hosts.notes("start")[started:]), name, 120
        )

    with postgres.Postgres(durable=SOAK) as primary, Proxy(primary.port) as proxy:
        url = primary.database()
        with primary.synchronous_standby() as standby:
            first_port = {"a": primary.port, "b": proxy.port, "c": primary.port}
            urls = {name: with_ports(url, port, standby.port) for name, port in first_port.items()}
            fleet = {name: hosts.start(name, urls[name]) for name in "abc"}

            def kill_and_restart(name):
                work_goes_on()
                time.sleep(chance.random())
                fleet[name].kill()
                time.sleep(1)
                hosts.start(name, urls[name])

            for _ in range(rounds):
                kill_and_restart(chance.choice("ac"))
                proxy.cut()
                wait_for(lambda: fleet["b"].ask("status")["troubles"], "b to be cut off", 60)
                proxy.restore()
                work_goes_on("b")
            primary.stop(crash=True)
            standby.promote()
            for _ in range(rounds):
                kill_and_restart(chance.choice("abc"))
            work_goes_on()
            fleet["a"].ngn("pause", "--all")
            new_url = with_ports(url, standby.port)
            is_open = "SELECT 1 FROM ngn_fires WHERE status IN ('pending', 'running')"
            wait_for(lambda: not postgres.query(new_url, is_open), "the last runs to end", 120)

            starts = Counter((key, int(fire)) for key, fire, _ in hosts.notes("start"))
            assert max(starts.values()) == 1
            values = dict(postgres.query(new_url, "SELECT task, value FROM ngn_keys"))
            for key in keys:
                counts = [int(count) for (count,) in hosts.notes("stored", key)]
                assert (
                    counts == list(range(1, len(counts) + 1)) and values[key] == f'"{counts[-1]}"'
                )
            runs, failed = (
                report(fleet["b"], "runs", "--status", status, "--limit", "100000")
                for status in ("success", "failure")
            )
            # A fire is lost, and never started, if its daemon is killed just after the claim.
            failed = [run for run in failed if run["reason"] != "lost"]
            assert {(run["task"], run["scheduled_for"]) for run in runs + failed} == set(starts)
            # A host that is cut off keeps its lock, so a run elsewhere may give up waiting for it.
            assert all(run["detail"].startswith("LockBusyError") for run in failed)
            assert len(runs) == len(hosts.notes("stored"))
            assert all(run["output"] == f"fire {run['scheduled_for']}" for run in runs)
            for run, host in itertools.product([runs[0], runs[-1]], fleet.values()):
                assert host.ngn("logs", run["ref"]).stdout == run["output"] + "\n"
                assert report(host, "show", run["ref"])["result"] == run["result"]
            print(len(runs), "runs:", dict(Counter(run["host"] for run in runs)))
