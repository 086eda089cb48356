"""Remote reads and table calls through libfabric. `make test-fabric` runs all tests of lost servers on it."""

from pathlib import Path

import pytest

from mishaps import MIB, resumed, together, whole_steps
from support import cli, wait_for
from test_cluster_loss import SIZE, go_on, reach

pytest_plugins = ["puppets", "clusters"]


@pytest.fixture
def by_fabric(pytestconfig):
    """How `status` begins to name the transport."""
    return f"fabric, by {'verbs' if pytestconfig.getoption('verbs') else 'tcp'}"


def fetched(cluster):
    return sum(cluster.status(number)["fabric_bytes"] for number in cluster.servers)


@pytest.mark.parametrize(("memory", "size"), [("64M", SIZE), ("8M", 24 * MIB)])
def test_clients_and_servers_are_read_from(cluster, by_fabric, memory, size):
    ranks = cluster.start(2, transport="fabric", memory=memory).writers([0, 1], {"drain": "lazy"}, pool="64M")
    together(ranks, f"commit(s, 0, size={size})")
    assert cluster.status(0)["transport"].startswith(by_fabric)
    # A spill file is not read remotely, so its second copy may come over TCP.
    assert fetched(cluster) >= (2 * size if size == SIZE else size)
    assert resumed(node="elsewhere", transport="fabric") == 0


@pytest.mark.parametrize(("servers", "clients", "copies"), [("fabric", "tcp", 1), ("tcp", "fabric", 0)])
def test_tcp_is_used_with_a_peer_that_has_no_fabric(cluster, servers, clients, copies):
    ranks = cluster.start(2, transport=servers).writers([0, 1], {"drain": "lazy"}, transport=clients)
    together(ranks, f"commit(s, 0, size={SIZE})")
    assert fetched(cluster) == copies * SIZE
    assert resumed(node="elsewhere", transport=clients) == 0


@pytest.mark.parametrize(("victim", "moment"), [(0, "write"), (1, "commit"), (2, "drain")])
def test_a_server_may_be_lost(cluster, by_fabric, victim, moment):
    ranks = cluster.start(3, transport="fabric").writers([victim, (victim + 1) % 3], {"drain": "lazy"})
    late = reach(moment, ranks)
    assert fetched(cluster) >= 4 * SIZE
    assert cluster.status(victim)["transport"].startswith(by_fabric)
    cluster.lose(victim)
    go_on(ranks, late)


@pytest.mark.parametrize(("transport", "reason"), [("auto", "tcp, because "), ("fabric", "has no provider")])
def test_status_says_why_tcp_is_used(cluster, monkeypatch, transport, reason):
    monkeypatch.setenv("FI_PROVIDER", "shm")
    ranks = cluster.start(2, transport=transport).writers([0, 1], {"drain": "lazy"})
    together(ranks, f"commit(s, 0, size={SIZE})")
    assert reason in cli("status", "out").stdout
    assert fetched(cluster) == 0 and whole_steps() == [0]


def test_fabric_is_refused_where_the_library_cannot_be_loaded(monkeypatch):
    Path("libfabric.so.1").write_text("no library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    refused = cli("up", "out", "--transport=fabric", check=False)
    assert refused.returncode == 1 and "libfabric cannot be loaded" in refused.stderr
    assert not Path("out").exists()


def calls_heard(cluster):
    return sum(cluster.status(number)["fabric_calls"] for number in cluster.servers)


def table_user(puppet, transport="fabric"):
    user = puppet().open(node="elsewhere", transport=transport, timeout=60)
    user("t = store.table('t', key=int); t.put(0, b'first')")
    return user


def await_fabric(cluster, user):
    """Until all of a run of calls go over it, which the first do not. Each is answered rightly."""

    def is_all_fabric():
        before = calls_heard(cluster)
        user("for key in range(1, 51): t.put(key, bytes([key])); assert t.get(key) == bytes([key])")
        return calls_heard(cluster) >= before + 100

    wait_for(is_all_fabric, "calls over the fabric")


def test_table_calls_are_messages_unless_they_are_large(cluster, puppet):
    cluster.start(1, transport="fabric")
    user = table_user(puppet)
    await_fabric(cluster, user)
    before = calls_heard(cluster)
    user(f"large = os.urandom({MIB}); t.put(-1, large)")
    assert calls_heard(cluster) == before
    assert user("t.get(-1) == large")
    assert calls_heard(cluster) == before + 1


@pytest.mark.parametrize(("servers", "clients"), [("fabric", "tcp"), ("tcp", "fabric")])
def test_tables_use_tcp_with_a_peer_that_has_no_fabric(cluster, puppet, servers, clients):
    cluster.start(1, transport=servers)
    assert table_user(puppet, clients)("{t.get(0) for _ in range(2000)}") == {b"first"}
    assert calls_heard(cluster) == 0


def test_a_table_fails_over_and_goes_on_over_the_fabric(cluster, puppet):
    cluster.start(3, transport="fabric")
    user = table_user(puppet)
    await_fabric(cluster, user)
    cluster.lose(int(user("t.stats()[0].node").removeprefix("n")))
    assert user("t.get(0)") == b"first"
    await_fabric(cluster, user)


def test_killed_clients_and_a_forked_child_leave_the_fabric_working(cluster, puppet):
    cluster.start(1, transport="fabric")
    user = table_user(puppet)
    for _ in range(2):
        victim = table_user(puppet)
        await_fabric(cluster, victim)
        victim.begin("t.put(-1, bytes(100_000))\nwhile True: t.get(-1)")
        goal = calls_heard(cluster) + 10
        wait_for(lambda goal=goal: calls_heard(cluster) > goal, "its calls")
        victim.kill()
    await_fabric(cluster, user)
    user("if (child := os.fork()) == 0: del t, s, store; os._exit(0)\nos.waitpid(child, 0)")
    before = calls_heard(cluster)
    assert user("[t.get(0) for _ in range(20)]") == [b"first"] * 20
    assert calls_heard(cluster) == before + 20
