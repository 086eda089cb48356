"""One file that some processes reach through the buffer and others in the directory."""

import sqlite3
import sys
import textwrap
from contextlib import closing

import pytest

from preloading import drained, go_on, tree

pytest_plugins = ["puppets", "clusters", "preloading"]

APPEND = "with open('log', 'a') as log: log.write(sys.argv[1])"


def test_a_file_that_another_process_writes_directly_is_not_buffered(served):
    holder = served.paused("""
        fd = create('log', b'1', os.O_WRONLY | os.O_APPEND)
        os.dup2(fd, 2)
        pause()
        os.write(fd, b'3')
    """)
    served.run(APPEND, "2")
    go_on(holder)
    served.run(APPEND, "4")
    assert drained() == {"log": b"1234"}


def test_nor_is_one_that_the_process_has_inherited(served):
    served.run("put('a', b'old')")
    drained()
    with open("out/a") as file:
        code = "open('a', 'w').write('new'); assert os.read(int(sys.argv[1]), 9) == b'new'"
        served.run(code, file.fileno(), pass_fds=[file.fileno()])


def test_a_name_of_a_linked_file_is_removed_at_once(served):
    served.run("""
        put('a', b'one'), os.link('a', 'b'), os.link('a', 'c'), put('new', b'two')
        os.unlink('a'), os.rename('new', 'b')
        assert os.stat('c').st_nlink == 1
    """)
    assert tree() == {"b": b"two", "c": b"one"}


def test_a_preloaded_program_may_use_the_package_s_files_too(served):
    code = """
        import millpond, pathlib
        with millpond.open('.') as store:
            pathlib.Path('a').write_text('one two')
            store.drain()
            with store.file('a', 'r+') as file:
                file.write(b'ONE')
                assert file.pread(9, 0) == b'ONE two'
            pathlib.Path('b').write_text('old')
            with store.file('b', 'w') as file:
                file.write(pathlib.Path('a').read_bytes())
    """
    served.start(sys.executable, "-c", textwrap.dedent(code)).finish()
    assert drained() == {"a": b"ONE two", "b": b"ONE two"}


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_processes_share_an_sqlite_database(served, journal):
    connect = "import sqlite3; db = sqlite3.connect('db', timeout=60, isolation_level=None)"
    served.run(f"{connect}; db.execute('pragma journal_mode={journal}'); db.execute('create table t (n)')")
    insert = "insert into t select count(*) from t"
    code = f"{connect}; pause()\nfor _ in range(15): db.executescript('begin immediate; {insert}; commit')"
    writers = [served.paused(code) for _ in range(3)]
    for writer in writers:
        writer.popen.stdin.close()
    for writer in writers:
        writer.finish()
    drained()
    with closing(sqlite3.connect("out/db")) as db:
        assert [n for (n,) in db.execute("select n from t")] == list(range(45))
