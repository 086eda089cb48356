"""Services and servers come and go in transactions."""

import pytest

import millpond
from deals import serve
from mishaps import MIB, commit, status, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]


def provider(puppet, address, ready=True):
    """A process that has `svc`."""
    process = puppet().open()
    process(f"svc = store.service('viz', {address!r}); {'svc.ready()' if ready else ''}")
    return process


@pytest.fixture
def old(store, puppet):
    """The provider that `lookup` names at first. This process hosts the server."""
    assert store.lookup("viz") == []
    commit(store.stream("s"), 0)
    old = provider(puppet, "old")
    with store.transaction() as tx:
        tx.add_service("viz", "old")
    tx.wait()
    return old


def replace(store):
    with store.transaction() as tx:
        tx.add_service("viz", "new")
        tx.retire_service("viz", "old")
        tx.write(store.stream("layout"), 0).attrs["viz"] = "new"
    return tx


def assert_waits(tx, words):
    def is_named():
        with pytest.raises(millpond.Timeout) as raised:
            tx.wait(timeout=0.01)
        return words in str(raised.value)

    wait_for(is_named, words)


def test_a_service_is_replaced_phase_by_phase(store, puppet, old):
    tx = replace(store)
    assert_waits(tx, '"viz" at "new" to be ready')
    new = provider(puppet, "new", ready=False)
    assert_waits(tx, '"viz" at "new" to be ready')
    assert not old("svc.retiring()")

    new("svc.ready()")
    assert_waits(tx, '"viz" at "old" to empty its queue')
    assert old("svc.retiring()") and not new("svc.retiring()")
    assert (store.lookup("viz"), store.stream("layout").steps()) == (["old"], [])

    assert old("svc.emptied(); svc.wait_stop()") is True
    tx.wait()
    assert (new("store.lookup('viz')"), store.stream("layout").steps()) == (["new"], [0])


def test_an_abort_leaves_the_old_one_serving(store, puppet, old):
    new = provider(puppet, "new")
    with store.transaction() as tx:
        tx.add_service("viz", "new")
        tx.retire_service("viz", "old")
        tx.abort()
    with pytest.raises(millpond.Aborted):
        tx.wait()
    assert (store.lookup("viz"), old("svc.retiring()")) == (["old"], False)
    with pytest.raises(millpond.Timeout, match="not retired"):
        old("svc.wait_stop(0.05)")
    assert new("store.lookup('viz')") == ["old"]


def test_the_newcomers_death_aborts_and_the_emptied_one_serves_on(store, puppet, old):
    new, slow = provider(puppet, "new"), provider(puppet, "slow")
    with store.transaction() as tx:
        tx.add_service("viz", "slow")
    tx.wait()
    with store.transaction() as tx:
        tx.add_service("viz", "new")
        tx.retire_service("viz", "old")
        tx.retire_service("viz", "slow")
    old("wait_for(svc.retiring); svc.emptied()")
    old.begin("svc.wait_stop()")
    new.kill()
    with pytest.raises(millpond.Aborted, match='"new" has died'):
        tx.wait()
    assert old.result() is False
    assert (store.lookup("viz"), slow("svc.retiring()")) == (["old", "slow"], False)


@pytest.mark.parametrize("moment", ["before", "emptying"])
def test_the_retirees_death_does_not_abort(store, puppet, old, moment):
    provider(puppet, "new")
    if moment == "before":
        old.kill()
    tx = replace(store)
    if moment == "emptying":
        old("wait_for(svc.retiring)")
        old.kill()
    tx.wait()
    assert store.lookup("viz") == ["new"]


def test_a_newcomer_that_never_comes_aborts_it_after_the_timeout(spawn):
    serve(spawn, "out", timeout=1)
    with millpond.open("out") as store:
        with store.transaction() as tx:
            tx.add_service("viz", "nowhere")
        with pytest.raises(millpond.Aborted, match='"nowhere" to be ready'):
            tx.wait()


def test_lookup_leaves_out_the_dead_and_takes_back_the_restarted(store, puppet, old):
    with pytest.raises(millpond.Conflict, match=str(old.pid)):
        store.service("viz", "old")
    old.kill()
    wait_for(lambda: store.lookup("viz") == [])
    with store.service("viz", "old") as again:
        assert store.lookup("viz") == []
        again.ready()
        assert store.lookup("viz") == ["old"]
    assert store.lookup("viz") == []
    with pytest.raises(millpond.Invalid, match="closed"):
        again.ready()


def test_a_replacement_outlives_the_root(cluster, puppet):
    root = cluster.start(3).root()
    old, _ = provider(puppet, "old"), provider(puppet, "new")
    with millpond.open("out") as store:
        with store.transaction() as tx:
            tx.add_service("viz", "old")
        tx.wait()
        tx = replace(store)
        old("wait_for(svc.retiring)")
        cluster.lose(root)
        assert store.lookup("viz") == ["old"]
        assert old("svc.emptied(); svc.wait_stop()") is True
        tx.wait()
        assert store.lookup("viz") == ["new"]


def server_of(store, process):
    (server,) = (server for server in store.servers() if server.pid == process.pid)
    return server


def states(store):
    return {server.node: server.state for server in store.servers()}


@pytest.mark.parametrize(("count", "retiree"), [(1, "root"), (3, "root"), (3, "other")])
def test_a_standby_replaces_a_server_that_holds_undrained_steps(cluster, spawn, count, retiree):
    number = (cluster.start(count).root() + (retiree == "other")) % count
    standby = serve(spawn, "out", "--standby", node="spare")
    with millpond.open("out", node=f"n{number}") as store:
        s = store.stream("s", drain="lazy")
        commit(s, 0, 1, size=MIB)
        new, old = server_of(store, standby), server_of(store, cluster.servers[number])
        assert new.id in standby.stdout and new.id in [server["id"] for server in status()["servers"]]
        (unused,) = (server for server in status()["servers"] if server["state"] == "standby")
        assert (unused["id"], unused["clients"], unused["voter"]) == (new.id, 0, False)

        with store.transaction() as tx:
            tx.add_server(new.id)
            tx.retire_server(old)
        tx.wait()
        commit(s, 2, size=MIB)
        cluster.servers.pop(number).finish()
        assert not cluster.folder(number).exists()
        assert states(store) == {"spare": "up", **{f"n{other}": "up" for other in cluster.servers}}
        commit(s, 3, size=MIB)
        assert whole_steps() == [0, 1, 2, 3]
    cli("down", "out")
    assert drained_steps("out", "s") == [0, 1, 2, 3]
    standby.finish()


def test_an_abort_leaves_the_servers_as_they_were(spawn):
    old, new = serve(spawn, "out", node="old"), serve(spawn, "out", "--standby", node="new")
    with millpond.open("out", node="new") as store:
        with store.transaction() as tx:
            tx.add_server(server_of(store, new))
            tx.retire_server(server_of(store, old))
            tx.write(store.stream("s"), 0).put("x", [1], shape=2, start=0)
        with pytest.raises(millpond.Aborted, match="hole"):
            tx.wait()
        commit(store.stream("s"), 0)
        assert states(store) == {"old": "up", "new": "standby"}
        assert [server["clients"] for server in status()["servers"] if server["node"] == "new"] == [0]
    cli("down", "out")
    assert (old.wait(), new.wait()) == (0, 0)


@pytest.mark.parametrize("victim", ["retiree", "standby"])
def test_a_server_dies_while_the_transaction_waits(cluster, spawn, victim):
    cluster.start(3)
    standby = serve(spawn, "out", "--standby", node="spare")
    with millpond.open("out") as store, store.service("viz", "new") as service:
        commit(store.stream("s", drain="lazy"), 0)
        with store.transaction() as tx:
            tx.add_server(server_of(store, standby))
            tx.retire_server(server_of(store, cluster.servers[1]))
            tx.add_service("viz", "new")
        assert_waits(tx, '"new" to be ready')
        if victim == "standby":
            standby.kill()
            with pytest.raises(millpond.Aborted, match="spare has died"):
                tx.wait()
        else:
            cluster.lose(1)
            service.ready()
            tx.wait()
        expected = {"n0", "n2", "n1" if victim == "standby" else "spare"}
        wait_for(lambda: {node for node, state in states(store).items() if state == "up"} == expected)
        assert whole_steps() == [0]


def test_servers_that_cannot_be_added_or_retired(spawn):
    only, standby = serve(spawn, "out"), serve(spawn, "out", "--standby")
    with millpond.open("out") as store:
        with store.transaction() as tx:
            with pytest.raises(millpond.NotFound, match="millpond status"):
                tx.add_server("nobody")
            with pytest.raises(millpond.Invalid, match="text"):
                tx.retire_server(only.pid)
            with pytest.raises(millpond.Invalid, match="member already"):
                tx.add_server(server_of(store, only))
            with pytest.raises(millpond.Invalid, match="stands by"):
                tx.retire_server(server_of(store, standby))
            tx.retire_server(server_of(store, only))
        with pytest.raises(millpond.Aborted, match="last server"):
            tx.wait()


def test_bad_names_and_a_service_that_was_never_added(store):
    with store.transaction() as tx:
        for call in (store.service, tx.add_service, tx.retire_service):
            for name, address in [("", "a"), ("viz", ""), ("viz", ("host", 80)), (None, "a")]:
                with pytest.raises(millpond.Invalid):
                    call(name, address)
        with pytest.raises(millpond.Invalid):
            store.lookup(7)
        tx.retire_service("viz", "a")
    with pytest.raises(millpond.Aborted, match="has not been added"):
        tx.wait()
