"""PostgreSQL behind a network that fails."""

import asyncio
import contextlib

import pytest

from ngnd.core.run import UNCLAIMED
from tests.support import postgres
from tests.support.arbiters import Host, at, fires, on_a_loop, task, until
from tests.support.proxy import Proxy

JOB = task()


@pytest.fixture
def url():
    return postgres.shared().database()


@pytest.fixture
def proxy():
    with Proxy(postgres.shared().port) as proxy:
        yield proxy


async def connected(url, name, **options):
    host = Host(url, name, **{"grace": 0.3, **options})
    await host.flush()
    return host


@contextlib.asynccontextmanager
async def impatient(host):
    """Only while it cannot succeed, so that a loaded machine is not taken for an outage."""
    await host.flush()
    host.coordinator._line._seconds = 1
    yield
    host.coordinator._line._seconds = 30


@on_a_loop
async def test_a_ticks_claims_take_one_round_trip(url, proxy):
    a = await connected(proxy.reroute(url), "a", beat=60, busy_beat=60)
    before = proxy.requests
    verdicts = await a.bid_all([(task(f"j{n}", exclusive=(f"l{n}",)), at(0)) for n in range(1000)])
    assert {verdict.kind for verdict in verdicts} == {"won"}
    assert proxy.requests - before == 1


@on_a_loop
async def test_a_host_that_is_cut_off_skips_says_so_and_later_accounts_for_it(url, proxy, caplog):
    a = await connected(proxy.reroute(url), "a")
    async with impatient(a):
        proxy.cut()
        verdict = await a.verdict(JOB, at(0))
    assert verdict[:2] == ("skip", UNCLAIMED) and "cannot be reached" in verdict.detail
    for second in range(50):
        bid = asyncio.ensure_future(a.bid(JOB, at(second)))
        for _ in range(5):  # turns of the loop, so no wait at all
            await asyncio.sleep(0)
        assert bid.result() == "skip"
        a.skip(JOB, at(second), reason=UNCLAIMED)
    [health_error] = a.coordinator.health_errors()
    assert postgres.PASSWORD not in health_error + verdict.detail + caplog.text
    proxy.mend()
    await until(lambda: not a.coordinator.health_errors())
    await until(lambda: sum(n for (n,) in fires(url, "fires")) == 50)
    await until(lambda: set(fires(url, "status, skip_reason")) == {("skipped", UNCLAIMED)})
    assert a.health_errors[-2] and a.health_errors[-1] is None
    assert postgres.PASSWORD not in str(a.health_errors)
    assert len(fires(url)) < 20  # they were merged while they waited


@pytest.mark.parametrize("late", [False, True], ids=["answer lost", "claim arrives late"])
@on_a_loop
async def test_a_claim_of_unknown_fate_is_not_started_and_leaves_no_hold(url, proxy, late):
    a, b = await connected(proxy.reroute(url), "a", beat=60), Host(url, "b")
    async with impatient(a):
        proxy.cut(requests=late)
        assert await a.bid(JOB, at(0)) == "skip"
    await until(lambda: fires(url) == ([] if late else [("running", "a")]))
    assert await b.bid(task("other"), at(0)) == "won"  # nothing stays locked meanwhile
    proxy.mend()
    await until(lambda: fires(url))

    async def freed():
        await a.flush()
        return fires(url, "status, skip_reason") == [("skipped", UNCLAIMED)]

    await until(freed)
    assert await b.bid(JOB, at(1)) == "won"


@on_a_loop
async def test_an_outcome_outlasts_an_outage_and_a_restart(url, proxy, tmp_path):
    a = await connected(proxy.reroute(url), "a", state=tmp_path)
    assert await a.bid(JOB, at(0)) == "won"
    proxy.cut()
    a.release(JOB, at(0), "failure", exit_code=7)
    saved = (tmp_path / "fleet.outbox").read_bytes()
    a.die()
    (tmp_path / "fleet.outbox").write_bytes(saved + b'\n["end", {"ke')  # as kill -9 leaves it
    await Host(url, "a", state=tmp_path).flush()
    assert fires(url, "status, exit_code") == [("failure", 7)]


@on_a_loop
async def test_a_restart_of_the_database_between_ticks_costs_no_fire():
    with postgres.Postgres() as server:
        url = server.database()
        a = await connected(url, "a", beat=60, busy_beat=60, grace=30)
        assert await a.bid(JOB, at(0)) == "won"
        server.restart(crash=True)
        a.release(JOB, at(0))
        assert await a.bid(JOB, at(1)) == "won"
        assert fires(url, "status") == [("success",), ("running",)]


@on_a_loop
async def test_a_wrong_password_is_named_but_not_shown(url):
    verdict = await Host(url.replace(postgres.PASSWORD, "hunter2"), "a", grace=0).verdict(
        JOB, at(0)
    )
    assert "password authentication failed" in verdict.detail and "hunter2" not in verdict.detail


@on_a_loop
async def test_a_table_locked_by_someone_else_is_not_waited_for(url):
    import psycopg

    a = await connected(url, "a")
    async with impatient(a):
        with psycopg.connect(url) as other:
            other.execute("LOCK TABLE ngn_fleet")
            assert await a.bid(JOB, at(0)) == "skip"
    await until(lambda: not a.coordinator.health_errors())
    assert await a.bid(JOB, at(1)) == "won"


@on_a_loop
async def test_a_message_that_is_overtaken_does_not_free_a_later_claim(url, proxy):
    a = await connected(proxy.reroute(url), "a", beat=0.01)
    async with impatient(a):
        proxy.cut()
        await until(a.coordinator.health_errors)
    deliver = proxy.bypass()
    await until(lambda: not a.coordinator.health_errors())
    assert await a.bid(JOB, at(0)) == "won"
    deliver()
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    await until(lambda: postgres.query(url, sessions) == [(2,)], "the old connection to end")
    assert await Host(url, "b").bid(JOB, at(0)) == "taken"
