"""Where a fleet meets steps, side runs, backfills and `--alone`."""

import asyncio

from ngnd.core.chains import ChainLink, SideChain
from ngnd.core.fleet import ClaimRequest
from ngnd.core.run import PAUSED, Run, RunRequest
from ngnd.core.task import Step
from ngnd.fleet.claims import longest_hold
from tests.fleet.test_contract import fall_silent, write
from tests.support import postgres, wait_for
from tests.support.fleet import FleetHost, at, fires, on_a_loop, select, task, until
from tests.support.project import report

MINUTE = 60_000


async def claim(host, job, fire, request):
    answer = asyncio.get_running_loop().create_future()
    host.coordinator.claim([ClaimRequest(job, fire, 1, request)], answer.set_result)
    return (await answer)[0].kind


def test_steps_hold_their_lock_on_every_host_which_can_each_name_their_run(hosts):
    url, note = postgres.shared().database(), 'echo {} $WHO >> "$NOTES"'.format
    upload = f"{note('upload $FILE')}; test $NGN_ATTEMPT = 2; echo sent $FILE; sleep 600"
    backup = {
        "key": "backup",
        "exclusive": "db",
        "retry": {"attempts": 2, "delay": "0s", "resume": True},
        "steps": [
            {"name": "dump", "command": f"{note('dump')}; echo shop.dump", "output": "FILE"},
            {"name": "upload", "command": upload},
        ],
        "finally": note("finally $NGN_STATUS"),
    }
    hosts.define(backup, {"key": "vacuum", "exclusive": "db", "command": "true"})
    a, b = hosts.start("a", url), hosts.start("b", url)
    name = f"a:{report(a, 'trigger', 'backup')['id']}"
    wait_for(lambda: len(hosts.notes("upload")) == 2, "the second attempt")
    assert b.trigger("vacuum")["skip_reason"] == 'lock "db" is held'

    assert "ended backup (run 1 on a)" in b.ngn("kill", name).stdout
    assert hosts.notes() == [
        ["dump", "a"],
        *[["upload", "shop.dump", "a"], ["finally", "failure", "a"]] * 2,
    ]
    shown = report(b, "show", name)
    assert (shown["reason"], shown["attempt"]) == ("killed", 2)
    assert f"run {name} has already ended" in b.ngn("kill", name).stderr
    assert b.trigger("vacuum")["status"] == "success"

    refused = b.ngn("rerun", name)
    assert refused.returncode == 1 and "`ngn rerun 2` on a" in refused.stderr
    assert "trigger backup --for" in refused.stderr
    again = report(a, "rerun", name, "--from", "upload")["id"]
    wait_for(lambda: len(hosts.notes("upload")) == 4, "the re-run")
    assert a.ngn("kill", f"a:{again}").returncode == 0
    assert len(hosts.notes("dump")) == 1


def test_a_hold_covers_the_time_that_finally_may_take():
    plain = task(timeout=MINUTE, kill_after=10_000)
    final_step = Step("finally", ("true",), timeout=30 * MINUTE)
    with_finally = task(timeout=MINUTE, kill_after=10_000, final_step=final_step)
    assert longest_hold(with_finally) == longest_hold(plain) + 30 * MINUTE + 10_000


@on_a_loop
async def test_an_offered_side_run_that_was_skipped_is_not_offered_again(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    offered = []
    b.coordinator.listener.fire_offered = offered.append
    link = ChainLink((), None, True, SideChain("export", 1))
    request = RunRequest("after", for_time=at(-86_400), is_side_run=True, link=link)
    a.coordinator.offer(Run(1, "job", at(0) + 1, request))
    [offer] = await until(lambda: offered)

    skipped = Run(1, "job", offer.scheduled_for, offer.request, status="skipped")
    skipped.skip_reason = PAUSED
    b.coordinator.report_skipped(task(hosts=("b",)), skipped)
    await b.flush()
    b.coordinator.read_offers()  # as at each start
    await b.flush()
    await asyncio.sleep(0)
    assert offered == [offer]


@on_a_loop
async def test_a_lost_run_that_was_alone_counts_but_is_reported_to_nobody(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    assert await claim(a, task(), at(0), RunRequest("manual", alone=True)) == "won"
    fall_silent(url, a)
    write(url, "UPDATE ngn_fires SET hold_until = 1")
    await until(lambda: b.task_states == {"job": (1, None)})
    await until(lambda: fires(url, "reason, teller") == [("lost", None)])
    assert b.lost == []


@on_a_loop
async def test_a_follower_in_a_backfill_replaces_no_run_on_another_host(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    job = task(overlap="replace")
    assert await a.claim(job, at(0)) == "won"
    assert await claim(b, job, at(1), RunRequest("after", backfill_of="export")) == "wait"
    assert select(url, "SELECT run_id FROM ngn_fires WHERE kill IS NOT NULL") == []
