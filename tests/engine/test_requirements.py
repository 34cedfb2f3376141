"""`requires`, `wait` and the wait for the network, through the real engine on a fake clock."""

import random

import pytest

from ngnd.core.fleet import ClaimResult
from ngnd.core.requirements import NETWORK_ONLINE, Unmet
from ngnd.core.run import Pause
from ngnd.core.task import FileTarget, Retry, Task
from ngnd.core.triggers.interval import IntervalTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.triggers.reboot import RebootTrigger
from tests.support.simulation import START, Simulation

SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000
DB, NAS = "db.service", "/srv/nas"
DOWN = {DB: Unmet("db is down"), NAS: Unmet("nas is away")}


def task(key="job", timing=None, **fields):
    return Task(key=key, timing=timing or ManualTrigger(), target=FileTarget(("true",)), **fields)


def started(*tasks, unmet=DOWN, **options):
    sim = Simulation(**options)
    sim.unmet = dict(unmet)
    sim.define(*tasks)
    return sim.start()


def states(sim, key="job"):
    return [(row.status, row.detail) for row in sim.rows(key)]


def test_a_fire_is_pending_until_all_is_there_and_nothing_is_polled_afterwards():
    sim = started(task(timing=IntervalTrigger(HOUR), requires=(DB, NAS)))
    sim.advance(HOUR - 1)
    assert (sim.probes, sim.jobs) == (0, {})
    sim.advance(MINUTE)
    assert states(sim) == [("pending", "waiting: db is down; nas is away")]
    del sim.unmet[DB]
    sim.advance(MINUTE)
    assert states(sim) == [("pending", "waiting: nas is away")]
    sim.unmet.clear()
    sim.advance(2 * SECOND)
    assert states(sim) == [("success", None)]
    probes = sim.probes
    sim.advance(30 * MINUTE)
    assert sim.probes == probes


@pytest.mark.parametrize(
    ("wait", "detail"), [(0, "nas is away"), (10 * MINUTE, "nas is away, after 10m")]
)
def test_it_fails_after_its_wait_and_names_what_it_lacks(wait, detail):
    sim = started(task(requires=("up.service", NAS), wait=wait))
    sim.engine.trigger("job")
    sim.advance(HOUR)
    [row] = sim.rows()
    assert (row.status, row.reason, row.detail) == ("failure", "spawn", detail)
    assert wait <= row.ended_at - START <= wait + 2 * SECOND
    assert (sim.starts, sim.engine.tasks["job"].task_state.failures) == ([], 1)


@pytest.mark.parametrize(
    ("comes_back", "reasons"), [(True, ["exit"] * 3), (False, ["exit", "spawn"])]
)
def test_a_retry_waits_too_and_a_wait_that_runs_out_is_not_retried(comes_back, reasons):
    sim = started(task(requires=(DB,), retry=Retry(3), exclusive=("lock",)), unmet={})
    sim.behave = lambda start: (100, False)
    sim.engine.trigger("job")
    sim.advance(50)
    sim.unmet = DOWN
    sim.advance(MINUTE)
    assert states(sim)[1:] == [("pending", "waiting: db is down")]
    sim.unmet = {} if comes_back else DOWN
    sim.advance(HOUR)
    assert [row.reason for row in sim.rows()] == reasons


def test_a_waiting_fire_holds_no_lock_or_slot_and_looks_again_once_it_gets_them():
    locked = {"exclusive": ("lock",), "lock_wait": 2 * MINUTE}
    sim = started(task(requires=(NAS,), **locked), task("rival", **locked), max_running=1)
    sim.behave = lambda start: (MINUTE, True)
    sim.engine.trigger("job")
    sim.engine.trigger("rival")
    sim.advance(SECOND)
    assert states(sim, "rival") == [("running", None)]
    sim.unmet.clear()
    sim.advance(10 * SECOND)
    assert "is held" in sim.rows("job")[0].detail
    sim.unmet = DOWN  # while it waits for the lock
    sim.advance(5 * MINUTE)
    assert states(sim) == [("pending", "waiting: nas is away")]
    sim.engine.trigger("rival")
    sim.unmet = {}
    sim.advance(5 * MINUTE)
    assert [start.task.key for start in sim.starts] == ["rival", "rival", "job"]


def test_correcting_a_name_ends_the_wait():
    sim = started(task(requires=(DB,)))
    sim.engine.trigger("job")
    sim.advance(MINUTE)
    sim.define(task(requires=("up.service",)))
    sim.advance(2 * SECOND)
    assert states(sim) == [("success", None)]


@pytest.mark.parametrize("how", ["kill", "pause", "remove"])
def test_a_waiting_fire_can_be_called_off(how):
    sim = started(task(timing=IntervalTrigger(HOUR), requires=(DB,)))
    sim.advance(HOUR + MINUTE)
    if how == "kill":
        sim.engine.kill(key="job", detail="killed")
    elif how == "pause":
        sim.engine.pause("job", Pause(sim.now()))
    else:
        sim.remove("job")
    sim.unmet.clear()
    probes = sim.probes
    sim.advance(20 * MINUTE)
    assert ([row.status for row in sim.rows()], sim.probes) == (["skipped"], probes)


@pytest.mark.parametrize(("answer", "status"), [("won", "failure"), ("taken", "skipped")])
def test_in_a_fleet_it_fails_only_if_no_other_host_has_run_it(answer, status):
    released = []

    class Coordinator:
        def delay(self, key, fire):
            return 0

        def claim(self, requests, done):
            sim.later(5, lambda: done([ClaimResult(answer) for _ in requests]))

        def release(self, task, run, outcome):
            released.append(outcome.status)

        def report_skipped(self, task, run):
            pass

    sim = Simulation()
    sim.unmet, sim.coordinator = DOWN, Coordinator()
    sim.define(task(timing=IntervalTrigger(HOUR), requires=(DB,)))
    sim.start().advance(HOUR + 11 * MINUTE)
    assert [row.status for row in sim.rows()] == [status]
    assert released == (["failure"] if answer == "won" else [])


@pytest.mark.parametrize("seed", range(30))
def test_through_crashes_each_fire_runs_once_and_only_when_it_has_what_it_requires(seed):
    chance = random.Random(seed)
    fields = {"requires": (DB,), "wait": HOUR, "exclusive": ("lock",), "lock_wait": HOUR}
    sim = started(*(task(key, **fields) for key in "abc"), seed=seed, max_running=2)
    sim.behave = lambda start: (chance.choice([100, 5000]), True)
    for key in "abc":
        sim.engine.trigger(key)
    sim.advance(100)
    down_since = 0

    def check_start(start):
        assert not sim.unmet or sim.elapsed - down_since < 1100

    sim.on_start = check_start
    for _ in range(20):
        if chance.random() < 0.3:
            sim.crash()
            sim.start()
        else:
            sim.unmet, down_since = {} if sim.unmet else DOWN, sim.elapsed
        sim.advance(chance.choice([1, 7, 400, 3000]))
    sim.unmet = {}
    sim.advance(MINUTE)
    assert sorted(start.task.key for start in sim.starts) == list("abc")


def rebooted(network):
    """A host that has been off over a fire, and whose network is in this state."""
    sim = started(
        task("late", IntervalTrigger(HOUR), catch_up="last"),
        task("boot", RebootTrigger()),
        task("eager", RebootTrigger(), wait=0),
        task("by hand"),
    )
    sim.advance(MINUTE)
    sim.cut_power()
    sim.advance(HOUR + 10 * MINUTE)
    sim.starts.clear()
    sim.has_systemd, sim.unmet = True, {NETWORK_ONLINE: network}
    sim.start(new_boot=True).engine.trigger("by hand")
    return sim


def keys_started(sim):
    return {start.task.key for start in sim.starts}


@pytest.mark.parametrize("comes_up", [True, False])
def test_fires_at_boot_wait_for_the_network_for_two_minutes_at_most(comes_up):
    sim = rebooted(Unmet("inactive", is_starting=True))
    sim.advance(115 * SECOND)
    assert keys_started(sim) == {"eager", "by hand"}
    assert states(sim, "late")[-1] == ("pending", f"waiting for {NETWORK_ONLINE}")
    if comes_up:
        sim.unmet = {}
    sim.advance(2 * SECOND if comes_up else 7 * SECOND)
    assert keys_started(sim) == {"eager", "by hand", "late", "boot"}


def test_nothing_waits_for_a_network_that_is_not_being_started():
    sim = rebooted(Unmet("inactive"))
    sim.advance(100)
    assert (len(sim.starts), sim.probes) == (4, 1)
