"""`ctx.kv` and `ctx.lock` in the coordinator, when runs are lost and the network fails."""

import asyncio
import contextlib
import dataclasses
import random

from ngnd.core.run import Run
from ngnd.fleet.client import FleetClient
from tests.support import postgres
from tests.support.fleet import FleetHost, at, fires, on_a_loop, select, task, until
from tests.support.proxy import Proxy


class Job:
    """A run that has won its fire, and asks what a job would."""

    @classmethod
    async def start(cls, host, definition, fire):
        assert await host.claim(definition, fire) == "won"
        job = cls()
        job.coordinator, job.task, job.writes = host.coordinator, definition, 0
        job.run = Run(host.ids[definition.key, fire], definition.key, fire)
        return job

    def _ask(self, method, *args):
        answer = asyncio.get_running_loop().create_future()
        method(*args, lambda *result: answer.set_result(result))
        return answer

    def get(self, key):
        return self._ask(self.coordinator.read_key, self.task, self.run, key)

    def set(self, key, value):
        self.writes += 1
        write = self.coordinator.write_keys
        return self._ask(write, self.task, self.run, str(self.writes), {key: value})

    def lock(self, name, wait=None):
        return self._ask(self.coordinator.take_lock, self.run, name, wait)


JOB = task(overlap="allow")


@on_a_loop
async def test_any_text_is_kept_and_read_back_as_a_dict_would(url):
    jobs = [await Job.start(FleetHost(url, name), JOB, at(n)) for n, name in enumerate("ab")]
    chance, model = random.Random(18), {}
    texts = ["", "\0", "\\u0000", "%s :x {y}", "null", "'\"", "é" * 5]
    keys = [*texts, "".join(chr(chance.randrange(0x10000, 0x20000)) for _ in range(1000))]
    for _ in range(60):
        key = chance.choice(keys)
        model[key] = chance.choice([*texts, None])
        assert await chance.choice(jobs).set(key, model[key]) == (None,)
        key = chance.choice(keys)
        assert await chance.choice(jobs).get(key) == (model.get(key), None)
    with contextlib.closing(FleetClient(url)) as client:
        stored = {row["key"]: row["value"] for row in client.stored_values("job")}
    assert stored == {key: value for key, value in model.items() if value is not None}


@on_a_loop
async def test_a_confined_source_cannot_read_what_another_stored(url):
    host = FleetHost(url, "a")
    await (await Job.start(host, JOB, at(0))).set("token", "x")
    origin = dataclasses.replace(JOB.origin, source="other", trusted=False)
    taken_over = await Job.start(host, dataclasses.replace(JOB, origin=origin), at(1))
    assert await taken_over.get("token") == (None, None)


@on_a_loop
async def test_a_lost_run_loses_its_locks_and_its_writes_are_refused(url):
    a = FleetHost(url, "a", heartbeat_s=60, busy_heartbeat_s=60)
    lost = await Job.start(a, task(overlap="allow", timeout=1, kill_after=1), at(0))
    assert await lost.set("count", "1") == (None,) and await lost.lock("x") == (True, None)
    other = await Job.start(FleetHost(url, "b", silent_after_s=1), JOB, at(1))
    assert await other.lock("x") == (True, None)
    assert fires(url, "reason")[0] == ("lost",)
    refusal = "the fleet has given this run up as lost"
    assert await lost.set("count", "2") == (refusal,) and await lost.lock("y") == (False, refusal)
    assert await other.get("count") == ("1", None)


@on_a_loop
async def test_calls_wait_out_an_outage_and_a_repeated_write_undoes_nothing():
    url = postgres.shared().database()
    with Proxy(postgres.shared().port) as proxy:
        host = FleetHost(proxy.reroute(url), "a", heartbeat_s=60, busy_heartbeat_s=60)
        first = await Job.start(host, JOB, at(0))
        second = await Job.start(FleetHost(url, "b"), JOB, at(1))
        await host.flush()
        host.coordinator._connection._timeout_s = 1
        proxy.cut(requests=False)
        write, lock = first.set("count", "1"), first.lock("x", 0)
        await until(lambda: select(url, "SELECT value FROM ngn_keys"))
        await second.set("count", "2")
        await until(host.coordinator.health_errors)
        assert not (write.done() or lock.done())
        host.coordinator._connection._timeout_s = 30
        proxy.restore()
        assert await write == (None,) and await lock == (True, None)
        assert await first.get("count") == ("2", None)


@on_a_loop
async def test_calls_fail_when_an_outage_lasts_too_long():
    url = postgres.shared().database()
    with Proxy(postgres.shared().port) as proxy:
        job = await Job.start(FleetHost(proxy.reroute(url), "a", job_wait_s=0.3), JOB, at(0))
        proxy.cut()
        answers = await asyncio.gather(job.get("a"), job.set("a", "1"), job.lock("x"))
        assert {answer[-1] for answer in answers} == {"the coordinator did not answer in 0.3 s"}
