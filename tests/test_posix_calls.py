"""Each family of calls and each handover, in C programs that also pass on a real directory."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest

from preloading import CALLS, drained, tree

pytest_plugins = ["puppets", "clusters", "preloading"]

BUILDS = {"plain": ["-U_FORTIFY_SOURCE"], "fortified": ["-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]}


def scenarios(source):
    return re.findall(r"SCENARIO\((\w+)\)", (CALLS / source).read_text())


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    @cache
    def compiled(source, *flags):
        program = tmp_path_factory.mktemp("calls") / Path(source).stem
        command = [
            "cc",
            "-O1",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-pthread",
            *flags,
            "-o",
            program,
            CALLS / source,
        ]
        subprocess.run(command, check=True)
        return program

    return compiled


@pytest.fixture
def play(served, spawn):
    """Runs a scenario in a folder of the store and in a real one. Gives what each directory then has."""

    def play(program, scenario):
        folders = [Path(top, f"{program.parent.name}-{scenario}") for top in ("plain", "out")]
        for folder in folders:
            folder.mkdir(parents=True)
        spawn([program, scenario], cwd=folders[0]).finish()
        process = served.start(program, scenario, cwd=folders[1])
        process.finish()
        assert process.stderr == ""
        return map(tree, folders)

    return play


@pytest.mark.parametrize("scenario", scenarios("families.c"))
def test_a_family_of_calls_is_served_from_the_buffer(play, compiled, scenario):
    for flags in BUILDS.values():
        expected, found = play(compiled("families.c", *flags), scenario)
        assert expected and not found
    assert drained() == tree("plain")


@pytest.mark.parametrize("scenario", scenarios("handovers.c"))
def test_what_cannot_be_served_is_handed_over(play, compiled, scenario):
    for flags in BUILDS.values():
        _, found = play(compiled("handovers.c", *flags), scenario)
        assert found["a"] == b"one two three"
        assert "kept" not in found
    assert drained() == tree("plain")


def test_a_buffered_library_is_loaded(served, compiled):
    library = compiled("late.c", "-shared", "-fPIC")
    served.run("put('late.so', get(sys.argv[1])); ctypes.CDLL('./late.so')", library)
    assert drained()["late"] == b"constructor, destructor"


def test_a_constructor_may_be_the_first_to_use_the_store_and_a_destructor_the_last(served, compiled):
    served.run("ctypes.CDLL(sys.argv[1])", compiled("late.c", "-shared", "-fPIC"))
    assert tree() == {}
    assert drained() == {"late": b"constructor, destructor", "later": b"never closed"}
