"""Each C block in the docs is a whole program. A page's programs run in order, in one folder, and a text
block right after one is what it prints."""

import re

from support import ROOT

pytest_plugins = ["c.fixtures"]


def test_the_programs_in_the_docs_run(build, spawn, mpirun, tmp_path):
    page = (ROOT / "docs/c.md").read_text()
    programs = re.findall(r"```c\n(.*?)```\n(?:\n```text\n(.*?)```)?", page, re.DOTALL)
    assert len(programs) == page.count("```c\n") > 0
    for number, (text, expected) in enumerate(programs):
        source = tmp_path / f"block{number}.c"
        source.write_text(text)
        if "millpond_mpi.h" in text:
            # The second run resumes.
            for size in (3, 2):
                output = mpirun(size, build(source, compiler="mpicc")).finish()
        else:
            output = spawn([build(source)]).finish()
        assert output == expected
