"""Which paths the preload library serves, and what happens at the edge of those."""

import os
import sys
from pathlib import Path

from mishaps import UNPRIVILEGED
from preloading import drained, go_on, tree

pytest_plugins = ["puppets", "clusters", "preloading"]


def test_other_paths_start_no_thread_and_open_nothing(served):
    Path("other/out").mkdir(parents=True)
    served.run(
        """
        names = ['a', 'outer', 'other/out/a', 'other/out/b', 'out/../b', 'out/.millpond/a']
        for name in [*names, *map(os.path.abspath, names)]:
            fd = os.open(name, os.O_CREAT | os.O_WRONLY)
            assert fd == 3 and not is_served(fd) and os.stat(name).st_ino == os.fstat(fd).st_ino
            os.close(fd)
            os.unlink(name)
        assert 'out' in os.listdir() and len(os.listdir('/proc/self/task')) == 1
        """,
        cwd=".",
    )


def test_every_way_into_the_store_leads_to_the_buffer(served):
    Path("above").symlink_to(".")
    Path("alias").symlink_to("out")
    Path("out/sub").mkdir()
    Path("out/away").symlink_to("..")
    served.run(
        """
        put('out/a', b'x')
        top, sub = os.open('.', os.O_RDONLY), os.open('out/sub', os.O_PATH)
        for name in [os.path.abspath('out/a'), './/out/./a', 'above/out/a', 'alias/a', 'out/away/out/a']:
            assert get(name) == b'x', name
        assert os.stat('out/a', dir_fd=top).st_size == os.stat('../a', dir_fd=os.dup(sub)).st_size == 1
        os.chdir('alias/sub')
        assert get('../a') == b'x'
        open('../away/outside', 'w').write('y')
        """,
        cwd=".",
        env={"MILLPOND_POSIX_ALIAS": Path("alias").absolute()},
    )
    served.run(
        "assert get(os.environ['PWD'] + '/../a') == b'x'",
        cwd="out/sub",
        env={"PWD": Path("alias/sub").absolute()},
    )
    assert tree() == {} and Path("outside").read_text() == "y"


def test_a_rename_s_target_may_be_the_first_relative_path(served):
    folder = os.open("out", os.O_RDONLY)
    code = """
        for name, folder in [('a', None), ('b', int(sys.argv[1]))]:
            put(sys.argv[2], b'x')
            os.rename(sys.argv[2], name, dst_dir_fd=folder)
    """
    served.run(code, folder, Path("out/new").resolve(), pass_fds=[folder])
    os.close(folder)
    assert tree() == {} and drained() == {"a": b"x", "b": b"x"}


def test_patterns_choose_what_is_buffered(served):
    patterns = {"MILLPOND_POSIX_INCLUDE": "*.dat\nruns/1*", "MILLPOND_POSIX_EXCLUDE": "logs\nx*"}
    buffered, direct = ["a.dat", "runs/b.dat", "runs/10/c"], ["a.txt", "x.dat", "logs/a.dat", "runs/2"]
    served.run(
        f"""
        os.makedirs('runs/10'), os.mkdir('logs')
        for name in {buffered + direct}:
            open(name, 'w').write(name)
        assert sorted(os.listdir('runs')) == ['10', '2', 'b.dat']
        """,
        env=patterns,
    )
    assert sorted(tree()) == sorted(direct)
    served.run("os.rename('a.dat', 'x.dat'); os.rename('a.txt', 'runs/b.dat')", env=patterns)
    found = drained()
    assert (found["x.dat"], found["runs/b.dat"], len(found)) == (b"a.dat", b"a.txt", 5)


def test_a_whole_file_does_not_grow_in_the_directory(served):
    code = "for name in 'ab': os.fsync(create(name, b'x', os.O_WRONLY | os.O_APPEND))\npause()"
    writer = served.paused(code, env={"MILLPOND_POSIX_WHOLE": "b"})
    assert drained() == {"a": b"x"}
    go_on(writer)
    assert drained() == {"a": b"x", "b": b"x"}


def test_files_and_folders_move_in_and_out_while_they_are_open(served):
    Path("incoming").write_text("in")
    served.run("""
        os.mkdir('d'), os.mkdir('e'), put('replaced', b'old'), put('d/closed', b'1')
        fds = [create(name, b'one') for name in ['a', 'd/open', 'e/open']]
        os.rename('a', '../a'), os.rename('d', '../d')
        os.rename('e', 'f'), os.rename('../incoming', 'replaced')
        assert [is_served(fd) for fd in fds] == [False, False, True]
        for fd in fds:
            os.write(fd, b' two')
    """)
    assert Path("a").read_text() == "one two" and tree("d") == {"closed": b"1", "open": b"one two"}
    assert drained() == {"f/open": b"one two", "replaced": b"in"}


def test_a_folder_is_drained_into_before_it_is_closed_to_writing(served):
    served.run("""
        for name in 'de':
            os.mkdir(name), put(f'{name}/a', b'x')
        os.chmod('d', 0o555), os.fchmod(os.open('e', os.O_RDONLY), 0o500)
    """)
    assert tree() == {"d/a": b"x", "e/a": b"x"}


def test_a_read_only_file_is_handed_to_its_writer(served):
    code = "from at_hand import *; fd = create('a', b'one', mode=0o444); os.dup2(fd, 1); os.write(1, b' two')"
    served.start(*UNPRIVILEGED, sys.executable, "-S", "-c", code).finish()
    assert tree() == {"a": b"one two"} and Path("out/a").stat().st_mode & 0o777 == 0o444


def test_a_drain_between_two_looks_changes_no_identity(served):
    looker = served.paused("""
        put('a', b'x')
        identity = lambda status: (status.st_dev, status.st_ino, status.st_ctime_ns)
        folder = os.open('.', os.O_RDONLY)
        before, folder_before = identity(os.stat('a')), identity(os.fstat(folder))
        pause()
        fd = os.open('a', os.O_RDONLY)
        assert not is_served(fd) and identity(os.fstat(fd)) == identity(os.stat('a')) == before
        assert identity(os.fstat(folder)) == folder_before
        os.link('a', 'b')
        assert os.path.samefile('a', 'b')
    """)
    drained()
    go_on(looker)


def test_a_call_that_passes_the_hooks_fails(served):
    served.run("""
        fd, unhooked = create('a', b'x'), ctypes.CDLL('libc.so.6', use_errno=True)
        assert unhooked.write(fd, b'y', 1) == -1 and ctypes.get_errno() == errno.EBADF
        assert unhooked.open(b'/proc/self/fd/%d' % fd, os.O_WRONLY) == -1
        with fails(errno.EOPNOTSUPP):
            fcntl.ioctl(create('b'), 0x40049409, fd)
    """)
    assert drained() == {"a": b"x", "b": b""}


def test_a_store_that_is_not_absolute_gets_a_warning(served):
    process = served.python("open('a', 'w').write('x')", env={"MILLPOND_POSIX": "out"})
    process.finish()
    assert "must be the absolute path" in process.stderr and tree() == {"a": b"x"}
