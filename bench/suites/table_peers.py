"""Starts the databases that tables are compared with, on loopback and with their files in tmpfs."""

import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.launch import (
    LOOPBACK,
    Process,
    free_port,
)
from harness.plan import folder_in, require

CASSANDRA_VERSION = "5.0.5"
START_SECONDS_MAX = 180
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>bench</groupId><artifactId>peer</artifactId><version>1</version>
<dependencies><dependency><groupId>org.apache.cassandra</groupId><artifactId>cassandra-all</artifactId>
<version>{CASSANDRA_VERSION}</version></dependency></dependencies></project>"""
JAVA_PACKAGES = {
    "java.base": """java.io java.lang java.lang.module java.lang.reflect java.nio java.util
        java.util.concurrent java.util.concurrent.atomic jdk.internal.loader jdk.internal.math
        jdk.internal.misc jdk.internal.module jdk.internal.ref jdk.internal.reflect jdk.internal.util.jar
        sun.nio.ch""",
    "java.management.rmi": "com.sun.jmx.remote.internal.rmi",
    "java.rmi": "sun.rmi.registry sun.rmi.server",
    "jdk.management": "com.sun.management.internal",
}


@contextmanager
def serving(command: list[str], port: int, folder: Path) -> Iterator[str]:
    """Gives the address once the server listens there."""
    log = folder / "output"
    with log.open("wb") as output:
        process: Process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS_MAX
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, port)) == 0:
                    break
            is_starting = process.poll() is None and time.monotonic() < deadline
            require(is_starting, f"{command[0]} did not start: {log.read_text()[-2000:]}")
            time.sleep(0.2)
        yield f"{LOOPBACK}:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def redis(tmpfs: Path) -> Iterator[str]:
    """It writes no file at all, so unlike the others it loses its data when it is killed."""
    port = free_port()
    command = ["redis-server", "--bind", LOOPBACK, "--port", str(port), "--save", "", "--appendonly", "no"]
    with folder_in(tmpfs) as folder, serving(command, port, folder) as address:
        yield address


def cassandra_jars(programs: Path) -> Path:
    folder = programs / f"cassandra-{CASSANDRA_VERSION}"
    if not (folder / "jars").exists():
        folder.mkdir(exist_ok=True)
        (folder / "pom.xml").write_text(POM)
        command = ["mvn", "--quiet", "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=new"]
        subprocess.run(command, cwd=folder, check=True)
        (folder / "new").rename(folder / "jars")
    return folder / "jars"


@contextmanager
def cassandra(tmpfs: Path, programs: Path) -> Iterator[str]:
    jars, port, storage_port = cassandra_jars(programs), free_port(), free_port()
    with folder_in(tmpfs) as folder:
        (folder / "cassandra.yaml").write_text(f"""
cluster_name: bench
num_tokens: 16
partitioner: org.apache.cassandra.dht.Murmur3Partitioner
endpoint_snitch: SimpleSnitch
commitlog_sync: periodic
commitlog_sync_period: 10000ms
listen_address: {LOOPBACK}
rpc_address: {LOOPBACK}
storage_port: {storage_port}
native_transport_port: {port}
seed_provider:
  - class_name: org.apache.cassandra.locator.SimpleSeedProvider
    parameters:
      - seeds: "{LOOPBACK}:{storage_port}"
""")
        (folder / "logback.xml").write_text(
            '<configuration><appender name="out" class="ch.qos.logback.core.ConsoleAppender"><encoder>'
            "<pattern>%msg%n</pattern></encoder></appender>"
            '<root level="ERROR"><appender-ref ref="out"/></root></configuration>'
        )
        opened = [f"{module}/{name}" for module, names in JAVA_PACKAGES.items() for name in names.split()]
        command = [
            *(
                "java",
                "-Xms4G",
                "-Xmx4G",
                "-XX:+UseParallelGC",
                f"-javaagent:{next(jars.glob('jamm-*.jar'))}",
            ),
            *(f"--add-opens={name}=ALL-UNNAMED" for name in opened),
            f"-Dcassandra.config=file://{folder}/cassandra.yaml",
            f"-Dcassandra.storagedir={folder}",
            f"-Dlogback.configurationFile={folder}/logback.xml",
            "-Dcassandra-foreground=yes",
            "-Dcassandra.skip_wait_for_gossip_to_settle=0",
            *("-cp", f"{jars}/*", "org.apache.cassandra.service.CassandraDaemon"),
        ]
        with serving(command, port, folder) as address:
            yield address


def db_bench(tmpfs: Path, records: int) -> tuple[float, float]:
    """Its rates of random writes and of random reads."""
    with folder_in(tmpfs) as folder:
        sizes = [f"--num={records}", "--key_size=20", "--value_size=1000", "--compression_type=none"]
        command = ["db_bench", f"--db={folder}", "--benchmarks=filluniquerandom,readrandom", *sizes]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    written, read = map(float, re.findall(r"micros/op (\d+) ops/sec", output))
    return written, read
