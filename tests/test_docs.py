"""The snippets of the README and the manual run. A page's blocks in one language are one script."""

import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import millpond
from manual import PAGES, all_blocks, blocks
from mishaps import whole_steps
from support import ROOT, drained_steps, wait_for

pytest_plugins = ["c.fixtures", "fortran.fixtures", "replays", "slurms", "sshds"]

# Where the blocks are run that need more than the tests here set up.
ELSEWHERE = {
    ("docs/c.md", "c"): "test_c.py",
    ("docs/fortran.md", "fortran"): "test_fortran.py",
    ("docs/files.md", "c"): "test_c_files.py",
    ("docs/files.md", "fortran"): "test_fortran_files.py",
    ("docs/posix.md", "sh"): "test_posix_run.py",
    ("docs/watching.md", "sh"): "test_watching.py",
    ("docs/install.md", "sh"): "packages/from_source.py",
    ("docs/pytorch.md", "python"): "test_torch.py",
    **{(f"docs/{it}.md", kind): "packages/users.py" for it in ("c", "fortran") for kind in ("sh", "cmake")},
}
PLAIN_SHELL = [
    "README.md",
    *(f"docs/{it}.md" for it in ("cluster", "command", "first-job", "network", "replay")),
]
HERE = {
    "python": PAGES,
    "text": PAGES,
    "c": ["docs/first-job.md", "docs/replay-checkpoints.md"],
    "fortran": ["docs/first-job.md"],
    "sql": ["docs/format-table.md"],
    "sh": [*PLAIN_SHELL, "docs/benchmarks-method.md", "docs/forwarding.md", "docs/slurm.md"],
}


def is_batch(block):
    return "#SBATCH" in block


def is_make(block):
    return block.startswith("make ")


@pytest.fixture
def first_job():
    """The manual's `./simulate`."""
    Path("simulate").write_text(f"#!{sys.executable}\n" + blocks("docs/first-job.md", "python")[0])
    Path("simulate").chmod(0o755)


def test_every_block_has_a_test():
    for page in PAGES:
        for language in {block.language for block in all_blocks(page)}:
            test = ELSEWHERE.get((page, language))
            assert page in HERE.get(language, []) or test, (page, language)
            assert not test or Path(page).name in (ROOT / "tests" / test).read_text()


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (ROOT / page for page in PAGES):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


@pytest.mark.parametrize(
    "page", [it for it in PAGES if blocks(it, "python") and (it, "python") not in ELSEWHERE]
)
def test_python_blocks_run(mpirun, page):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    mpirun(1, sys.executable, "page.py").finish()


@pytest.mark.parametrize("language", ["c", "fortran"])
def test_the_first_job_is_the_same_in_each_language(build, fortran, run_manual, first_job, mpirun, language):
    compile = fortran if language == "fortran" else lambda source, mpi: build(source, compiler="mpicc")
    run_manual("first-job.md", language, ".f90" if language == "fortran" else ".c", compile)
    assert drained_steps("out", "heat")[-1] == 500 and mpirun(1, "./simulate").finish() == "T = 500\n"


def test_the_outline_of_a_checkpointing_rank_runs(build, logged, open_mpi):
    (outline,) = blocks("docs/replay-checkpoints.md", "c")
    Path("outline.c").write_text(f"""#include <millpond_mpi.h>
    static void advance(double *T) {{ ++*T; }}
    int main(void) {{
        millpond_store *store; millpond_stream *heat; double T[1] = {{0}};
        int64_t shape[] = {{1, 1}}, *start = NULL, *count = shape, *halo = NULL, step, last = 250;
        MPI_Init(NULL, NULL);
        {outline}
        return millpond_close(store) || MPI_Finalize();
    }}
    """)
    logged(open_mpi, 1, build(Path("outline.c").absolute(), compiler="mpicc")).finish()
    assert drained_steps("out", "heat") == [0, 100, 200]


@pytest.mark.parametrize("page", PLAIN_SHELL)
def test_shell_blocks_run(hosts, first_job, open_mpi, page):
    shutil.copy(ROOT / "examples/lammps/in.melt", ".")
    if "./app" in (ROOT / page).read_text():
        Path("app").write_text(f"#!/bin/sh\nexec {open_mpi.build('workers.c')} 40 0\n")
        Path("app").chmod(0o755)
    variables = [
        f"HOME={os.getcwd()}",
        f"XDG_CACHE_HOME={ROOT}/build/cache",
        "OMPI_MCA_rmaps_base_oversubscribe=1",
    ]
    script = "".join(block for block in blocks(page, "sh") if not is_batch(block) and not is_make(block))
    job = hosts.start("env", *variables, "bash", "-exc", script)
    output = job.finish()
    assert ("T = 500" if "./simulate" in script else "workers that disagree: 0") in output
    assert not re.search("millpond: (error|warning: nothing was protected)", job.stderr)


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks-method.md"])
def test_the_make_commands_have_rules(spawn, page):
    """They take minutes each, and one of them is this very suite."""
    for line in re.findall(r"^make [^#\n]*", "".join(filter(is_make, blocks(page, "sh"))), re.MULTILINE):
        assert spawn(["make", "-C", ROOT, "--dry-run", *line.split()[1:], "MAKE=true"]).finish()


def test_the_readmes_batch_script_runs(slurm, first_job):
    (script,) = filter(is_batch, blocks("README.md", "sh"))
    assert "T = 500" in slurm(3).submit(script).finish()


def test_the_job_without_slurm_runs(hosts):
    """test_slurm.py runs that page's batch scripts."""
    (script,) = (block for block in blocks("docs/slurm.md", "sh") if not is_batch(block))
    Path("simulate").write_text(f"#!/bin/sh\nexec {sys.executable} {ROOT}/tests/programs/simulate.py\n")
    Path("simulate").chmod(0o755)
    output = hosts.output("env", "OMPI_MCA_plm_rsh_no_tree_spawn=1", "sh", "-c", script)
    assert set(re.findall(r"rank \d+ on (\w+)", output)) == {"n01", "n02", "n03"} and whole_steps() == [
        4,
        5,
    ]


@pytest.mark.parametrize("number", range(len(blocks("docs/forwarding.md", "sh"))))
def test_the_commands_that_forward_run(hosts, number):
    with millpond.open("out") as store:
        for name in ("heat", "probes"):
            with store.stream(name).write(1) as w:
                w.put("x", 1)
    Path("out/plots").mkdir()
    for name in ("restart.1", "plots/a", "summary.txt"):
        Path("out", name).write_text(name)
    first, own = (blocks("docs/forwarding.md", "sh")[it] for it in (0, number))
    keys = {
        name: hosts.output("sh", "-c", line).strip()
        for name, line in zip(("HERE", "THERE"), first.splitlines(), strict=False)
    }

    def start(verb):
        line = re.search(rf"millpond {verb} [^#\n]*", own + first)[0]
        line = re.sub(r"\w+\.example", "127.0.0.1", re.sub("T?HERE", lambda found: keys[found[0]], line))
        return hosts.start("sh", "-c", f"exec {line}")

    start("receive")
    start("forward").finish()
    wait_for(lambda: drained_steps("in", "heat") == [1], "the step")
    if "summary.txt" in own:
        wait_for(
            lambda: all(Path("in", name).exists() for name in ("restart.1", "plots/a", "summary.txt")),
            "the files",
        )


def test_the_queries_run(out):
    with millpond.open(out) as store:
        store.table("particles", key=int, indexes={"energy": float}).put(150, b"x", index={"energy": 4.0})
    with closing(sqlite3.connect(out / "particles.db")) as file:
        found = [
            file.execute(query).fetchall() for query in blocks("docs/format-table.md", "sql")[0].splitlines()
        ]
    assert found == [[(150, b"x")], [(150, 4.0, b"x")], [(150, 4.0)], [(1, 1)]]
