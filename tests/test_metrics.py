"""`millpond metrics`, read by Prometheus's own parser, and so the servers' counters too."""

import contextlib
import re
import signal
import socket
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import millpond
from mishaps import MIB, together
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def total(name, page=None):
    found = samples(page or cli("metrics", "out").stdout)
    values = [sample.value for sample in found if sample.name == f"millpond_{name}"]
    return sum(values) if values else None


def test_the_counters_add_up_and_the_catalogs_outlast_the_root(cluster):
    cluster.start(3)
    ranks = cluster.writers([0], {"drain": "lazy"})
    together(ranks, f"commit(s, 0, 1, size={4 * MIB}); s.write(2).abort('no')")
    wait_for(lambda: total("aborted_transactions_total") == 1)
    page = cli("metrics", "out").stdout
    expected = {
        "committed_steps_total": 2,
        "committed_bytes_total": 8 * MIB,
        "server_taken_in_bytes_total": 8 * MIB,
        "server_copied_bytes_total": 8 * MIB,
        "server_memory_used_bytes": 16 * MIB,
        "server_written_bytes_total": 0,
        "undrained_steps": 2,
        "undrained_bytes": 8 * MIB,
        "servers": 3,
    }
    assert {name: total(name, page) for name in expected} == expected
    for family in text_string_to_metric_families(page):
        assert family.documentation and (family.type == "counter") == family.samples[0].name.endswith(
            "_total"
        )

    cli("drain", "out")
    page = cli("metrics", "out").stdout
    assert total("server_written_bytes_total", page) == total("server_drained_bytes_total", page) == 8 * MIB
    assert (total("server_drained_steps_total", page), total("undrained_bytes", page)) == (2, 0)

    cluster.lose(cluster.root())
    wait_for(lambda: (total("epoch") or 0) > total("epoch", page), "a new root")
    assert (total("committed_steps_total"), total("server_reachable")) == (2, 2)


def test_a_remote_client_the_spill_tier_and_files_are_counted(cluster, puppet):
    cluster.start(1, memory="4M", spill="64M")
    writer = puppet().open(stream={"drain": "lazy"}, transport="tcp", node="n0")
    writer(f"commit(s, *range(8), size={MIB})")
    assert total("server_taken_in_bytes_total") == 8 * MIB
    assert 4 * MIB <= total("server_spilled_bytes_total") <= 8 * MIB
    writer("with store.file('f', 'w') as f: f.write(bytes(1000))")
    cli("drain", "out")
    assert (total("committed_steps_total"), total("committed_file_bytes_total")) == (8, 1000)
    assert total("server_drained_bytes_total") == 8 * MIB + 1000


def test_labels_stay_text(tmp_path):
    name = 'a"} 1 \\ é'
    with millpond.open(name, node=f"{name}\n", memory="4M"):
        found = samples(cli("metrics", name).stdout)
    assert {sample.labels["store"] for sample in found} == {str(tmp_path / name)}
    assert {sample.labels.get("node") for sample in found} == {None, rf"{name}\n"}


def start_exporter(spawn):
    exporter = spawn(["millpond", "metrics", "out", "--accept", "127.0.0.1:0"])
    exporter.wait_for_output("/metrics\n")
    return exporter, ("127.0.0.1", int(re.search(r":(\d+)/", exporter.stdout)[1]))


def get(address, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address[0]}:{address[1]}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_it_serves_from_before_the_store_exists(spawn, puppet):
    exporter, address = start_exporter(spawn)
    assert get(address)[0] == 503 and "no store" in exporter.stderr
    puppet().open()("commit(s, 0)")
    wait_for(lambda: get(address)[0] == 200 and total("committed_steps_total", get(address)[1]) == 1)
    assert (get(address, "/metrics?a=b")[0], get(address, "/")[0]) == (200, 404)
    for taken in ["{}:{}".format(*address), "9464"]:
        refused = cli("metrics", "out", "--accept", taken, check=False)
        assert refused.returncode == 1 and f'cannot listen on "{taken}"' in refused.stderr
    exporter.send_signal(signal.SIGTERM)
    exporter.finish()


def test_no_peer_can_hold_it_up(spawn, store):
    _, address = start_exporter(spawn)
    for request, status in [
        (b"GET /metrics HTTP/1.1\r\nX: " + b"x" * 20_000, 431),
        (b"\x00\x01\r\n\r\n", 400),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", 405),
    ]:
        with socket.create_connection(address, 30) as peer:
            peer.sendall(request)
            assert peer.recv(12) == b"HTTP/1.1 %d" % status

    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(100)]
        assert get(address)[0] == 200
        # Most are thrown out long before their time is up.
        assert sum(map(has_ended, idle)) >= 60
        idle[-1].sendall(b"GET /metrics HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            wait_for(lambda: idle[-1].send(b"x") == 0, "a trickle to be cut off", timeout=20)


def has_ended(peer):
    peer.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        return peer.recv(1) == b""
    return False
