"""PostgreSQL behind a network that fails."""

import asyncio
import contextlib

import pytest

from ngnd.core.run import UNCLAIMED
from tests.support import postgres
from tests.support.fleet import FleetHost, at, fires, on_a_loop, task, until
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
    host = FleetHost(url, name, **{"reconnect_grace_s": 0.3, **options})
    await host.flush()
    return host


@contextlib.asynccontextmanager
async def short_timeout(host):
    """Only while it cannot succeed, so that a loaded machine is not taken for an outage."""
    await host.flush()
    host.coordinator._connection._timeout_s = 1
    yield
    host.coordinator._connection._timeout_s = 30


@on_a_loop
async def test_a_ticks_claims_take_one_round_trip(url, proxy):
    a = await connected(proxy.reroute(url), "a", heartbeat_s=60, busy_heartbeat_s=60)
    before = proxy.requests
    results = await a.claim_all([(task(f"j{n}", exclusive=(f"l{n}",)), at(0)) for n in range(1000)])
    assert {result.kind for result in results} == {"won"}
    assert proxy.requests - before == 1


@on_a_loop
async def test_a_host_that_is_cut_off_skips_says_so_and_later_accounts_for_it(url, proxy, caplog):
    a = await connected(proxy.reroute(url), "a")
    async with short_timeout(a):
        proxy.cut()
        result = await a.claim_result(JOB, at(0))
    assert result[:2] == ("unreachable", UNCLAIMED) and "cannot be reached" in result.detail
    for second in range(50):
        claim = asyncio.ensure_future(a.claim(JOB, at(second)))
        for _ in range(5):  # turns of the loop, so no wait at all
            await asyncio.sleep(0)
        assert claim.result() == "unreachable"
        a.skip(JOB, at(second), reason=UNCLAIMED)
    [health_error] = a.coordinator.health_errors()
    assert postgres.PASSWORD not in health_error + result.detail + caplog.text
    proxy.restore()
    await until(lambda: not a.coordinator.health_errors())
    await until(lambda: sum(n for (n,) in fires(url, "fires")) == 50)
    await until(lambda: set(fires(url, "status, skip_reason")) == {("skipped", UNCLAIMED)})
    assert a.health_errors[-2] and a.health_errors[-1] is None
    assert postgres.PASSWORD not in str(a.health_errors)
    assert len(fires(url)) < 20  # they were merged while they waited


@pytest.mark.parametrize("late", [False, True], ids=["answer lost", "claim arrives late"])
@on_a_loop
async def test_a_claim_with_no_answer_is_not_started_and_leaves_no_hold(url, proxy, late):
    a, b = await connected(proxy.reroute(url), "a", heartbeat_s=60), FleetHost(url, "b")
    async with short_timeout(a):
        proxy.cut(requests=late)
        assert await a.claim(JOB, at(0)) == "unreachable"
    await until(lambda: fires(url) == ([] if late else [("running", "a")]))
    assert await b.claim(task("other"), at(0)) == "won"  # nothing stays locked meanwhile
    proxy.restore()
    await until(lambda: fires(url))

    async def freed():
        await a.flush()
        return fires(url, "status, skip_reason") == [("skipped", UNCLAIMED)]

    await until(freed)
    assert await b.claim(JOB, at(1)) == "won"


@on_a_loop
async def test_an_outcome_outlasts_an_outage_and_a_restart(url, proxy, tmp_path):
    a = await connected(proxy.reroute(url), "a", state=tmp_path)
    assert await a.claim(JOB, at(0)) == "won"
    proxy.cut()
    a.release(JOB, at(0), "failure", exit_code=7)
    saved = (tmp_path / "fleet.outbox").read_bytes()
    a.die()
    (tmp_path / "fleet.outbox").write_bytes(saved + b'\n["end", {"ke')  # as kill -9 leaves it
    await FleetHost(url, "a", state=tmp_path).flush()
    assert fires(url, "status, exit_code") == [("failure", 7)]


@on_a_loop
async def test_a_restart_of_the_database_between_ticks_costs_no_fire():
    with postgres.Postgres() as server:
        url = server.database()
        a = await connected(url, "a", heartbeat_s=60, busy_heartbeat_s=60, reconnect_grace_s=30)
        assert await a.claim(JOB, at(0)) == "won"
        server.restart(crash=True)
        a.release(JOB, at(0))
        assert await a.claim(JOB, at(1)) == "won"
        assert fires(url, "status") == [("success",), ("running",)]


@on_a_loop
async def test_a_wrong_password_is_named_but_not_shown(url):
    result = await FleetHost(
        url.replace(postgres.PASSWORD, "hunter2"), "a", reconnect_grace_s=0
    ).claim_result(JOB, at(0))
    assert "password authentication failed" in result.detail and "hunter2" not in result.detail


@on_a_loop
async def test_a_table_locked_by_someone_else_is_not_waited_for(url):
    import psycopg

    a = await connected(url, "a")
    async with short_timeout(a):
        with psycopg.connect(url) as other:
            other.execute("LOCK TABLE ngn_fleet")
            assert await a.claim(JOB, at(0)) == "unreachable"
    await until(lambda: not a.coordinator.health_errors())
    assert await a.claim(JOB, at(1)) == "won"


@on_a_loop
async def test_a_message_that_is_overtaken_does_not_free_a_later_claim(url, proxy):
    a = await connected(proxy.reroute(url), "a", heartbeat_s=0.01)
    async with short_timeout(a):
        proxy.cut()
        await until(a.coordinator.health_errors)
    deliver = proxy.bypass()
    await until(lambda: not a.coordinator.health_errors())
    assert await a.claim(JOB, at(0)) == "won"
    deliver()
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    await until(lambda: postgres.query(url, sessions) == [(2,)], "the old connection to end")
    assert await FleetHost(url, "b").claim(JOB, at(0)) == "taken"
