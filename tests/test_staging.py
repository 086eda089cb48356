"""Staging nodes: writers that have no server on their node, and readers on yet other nodes."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, checked, commit, together, whole_steps
from networks import Network
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]

LAZY = {"drain": "lazy"}


def clients(cluster):
    return [cluster.status(number).get("clients") for number in cluster.servers]


def test_writers_move_to_a_server_that_joins(cluster):
    ranks = cluster.start(1, failure_timeout="4s").writers([10, 11, 12, 13], {"keep": 2})
    together(ranks, "commit(s, 0)")
    assert clients(cluster) == [4]
    for rank in ranks:
        rank.begin(
            f"""
            number = 0
            while not Path("enough").exists() or number < int(Path("enough").read_text()):
                commit(s, number := number + 1, size={MIB})
            """
        )
    cluster.add(1)
    wait_for(lambda: clients(cluster) == [2, 2], "the writers to spread")
    last = millpond.open("out", mode="r").stream("s").latest().number + 500
    Path("count").write_text(str(last))
    Path("count").rename("enough")
    [rank.result() for rank in ranks]
    together(ranks, "store.close()")
    assert whole_steps() == [last - 1, last]


def test_idle_writers_cost_their_server_no_thread(cluster):
    server = cluster.start(1).servers[0]
    options = {**cluster.settings, "node": "n10", "pool": "1M", "group": "job", "size": 100}

    def bulk_threads():
        with contextlib.suppress(OSError):
            names = [name.read_text() for name in Path(f"/proc/{server.pid}/task").glob("*/comm")]
            return names.count("millpond-bulk\n")

    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(millpond.open("out", rank=rank, **options)) for rank in range(100)]
        for number in range(3):
            writers = [store.stream("s").write(number) for store in stores]
            for rank, writer in enumerate(writers):
                writer.append("a", [number + rank])
                writer.commit()
            writers[0].wait()
            assert stores[0].stream("s")[number]["a"][:].tolist() == list(range(number, number + 100))
            wait_for(lambda: bulk_threads() == 0, "the threads to end", timeout=5)


def test_writers_find_their_servers_again_after_a_restart(cluster):
    ranks = cluster.start(2).writers([10, 11], LAZY)
    together(ranks, f"commit(s, 0, size={MIB})")
    for server in cluster.servers.values():
        server.kill()
    for rank in ranks:
        rank.begin(f"commit(s, 1, size={MIB})")
    cluster.restart()
    [rank.result() for rank in ranks]
    assert [server.node for server in millpond.open("out", mode="r").servers()] in (
        ["n0", "n1"],
        ["n1", "n0"],
    )
    assert whole_steps() == [0, 1]


def test_a_writer_whose_servers_stay_away_is_told_where_it_looked(cluster):
    (writer,) = cluster.start(1, failure_timeout="1s").writers([10], LAZY)
    writer("commit(s, 0)")
    address = cluster.status(0)["address"]
    cluster.servers[0].kill()
    with pytest.raises(millpond.Unavailable, match=f"tried {address} \\(node n0\\)"):
        writer("commit(s, 1)")
    cluster.restart()
    assert whole_steps() == [0]


def test_three_readers_follow_four_writers_across_nodes(cluster, puppet):
    ranks, readers = cluster.start(3).writers([0, 1, 2, 10], {"keep": 1}), [puppet() for _ in range(3)]
    field = "field = lambda n: np.arange(400 * 300.0).reshape(400, 300) + n"
    for column, (reader, node) in enumerate(zip(readers, ["n1", "n20", "n21"], strict=True)):
        reader.open(mode="r", node=node, transport=cluster.settings["transport"])
        reader(f"{field}; box = np.s_[50:350, {column * 100} : {column * 100 + 100}]; steps = s.follow()")
        reader.begin("[step.number for step in steps if (step['T'][box] == field(step.number)[box]).all()]")
    together(
        ranks,
        f"""
        {field}
        for n in range(30):
            with s.write(n) as w:
                w.put("T", field(n)[100 * store.rank :][:100], shape=(400, 300), start=(100 * store.rank, 0))
        store.close()
        """,
    )
    assert [reader.result() for reader in readers] == [list(range(30))] * 3


def test_a_reader_on_another_node_gets_the_steps_of_a_writer_that_dies(cluster, puppet):
    ranks = cluster.start(2, failure_timeout="2s").writers([0, 10])
    reader = puppet().open(mode="r", node="n20")
    reader("steps = s.follow()")
    together(ranks, "commit(s, 0, 1)")
    ranks[1].kill()
    assert reader("[checked(next(steps)) for _ in range(2)]") == [0, 1]
    with pytest.raises(millpond.WriterLost):
        reader("next(steps)")


def test_a_contact_stands_in_for_the_directory(cluster):
    cluster.start(2, contact="contact.json", memory="32M")
    assert Path("contact.json").stat().st_mode & 0o777 == 0o600
    with millpond.open("unseen/out", contact="contact.json", node="afar") as store:
        s = store.stream("s")
        steps = s.follow()
        commit(s, *range(4), size=20 * MIB, until="drained")
        listed = json.loads(cli("ls", "out", "s", "--json").stdout)[0]["steps"]
        assert not listed[0]["buffered"]
        assert [checked(next(steps)) for _ in range(4)] == s.steps() == [0, 1, 2, 3]
        assert checked(s.resume()) == 3
        with pytest.raises(millpond.Invalid, match="sees both directories"), store.transaction() as tx:
            tx.write(millpond.open("other").stream("s"), 0)
    assert not Path("unseen").exists()
    assert whole_steps() == [0, 1, 2, 3]


@pytest.mark.parametrize("fixed_port", [False, True])
def test_a_contact_leads_to_a_server_that_has_restarted(cluster, fixed_port):
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1] if fixed_port else 0}"
    cluster.start(1, contact="contact.json", listen=listen)
    Path("copy.json").write_bytes(Path("contact.json").read_bytes())
    with millpond.open("unseen", contact="copy.json" if fixed_port else "contact.json") as store:
        commit(store.stream("s", **LAZY), 0)
        cluster.servers[0].kill()
        cluster.restart()
        commit(store.stream("s"), 1)
    assert whole_steps() == [0, 1]


def test_a_contact_that_leads_nowhere_is_an_error(cluster):
    with pytest.raises(millpond.NotFound, match="cannot read the contact"):
        millpond.open("unseen", contact="contact.json")
    Path("notes").write_text("mine")
    with pytest.raises(millpond.Invalid, match="is not a contact"):
        millpond.open("unseen", contact="notes")
    assert "is not a contact" in cli("up", "out", "--contact=notes", check=False).stderr
    assert Path("notes").read_text() == "mine"

    address = cluster.start(1, contact="contact.json").status(0)["address"]
    cli("down", "out")
    store = millpond.open("unseen", contact="contact.json")
    for call in (lambda: store.stream("s").write(0), store.streams):
        with pytest.raises(millpond.Unavailable, match=f"tried {address}"):
            call()
    assert not Path("unseen").exists()


def test_an_unreachable_interface_is_skipped(spawn, puppet):
    network = Network(spawn, 3)
    for number in (0, 1):
        network.add_dead_end(number)
        flags = [f"--node=n{number}", "--memory=32M", "--listen=0.0.0.0", "--contact=contact.json"]
        spawn([*network.on(number), "millpond", "serve", "out", *flags]).wait_for_output("as process")
    writer = puppet(*network.on(2)).open(stream=LAZY, node="n2")
    writer(f"commit(s, 0, size={4 * MIB})")
    servers = sorted(writer("status()['servers']"), key=lambda server: server["node"])
    assert [server["address"].split(":")[0] for server in servers] == ["10.8.0.1", "10.8.1.1"]
    assert all(server["memory_used"] >= 4 * MIB for server in servers)

    network.plug(2, False)
    with pytest.raises(millpond.Unavailable, match=r"tried .*10\.8\.0\.1:\d+, 10\.9\.0\.1:\d+"):
        writer("millpond.open('unseen', contact='contact.json', failure_timeout=1).stream('s').write(1)")
