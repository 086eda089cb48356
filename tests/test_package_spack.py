"""What the Spack recipe and the manual repeat of the build's own files. Spack itself is not run."""

import re

import tomllib

import millpond
from support import ROOT

RECIPE = (ROOT / "packaging/spack/spack_repo/millpond/packages/millpond/package.py").read_text()
PAGE = (ROOT / "docs/install.md").read_text()


def test_the_recipe_and_the_manual_name_this_versions_archive():
    for text in (RECIPE, PAGE):
        assert set(re.findall(r"millpond-(\d+\.\d+\.\d+)", text)) == {millpond.__version__}
    assert f'version("{millpond.__version__}")' in RECIPE


def test_the_recipe_asks_for_the_versions_that_the_build_needs():
    python = tomllib.loads((ROOT / "pyproject.toml").read_text())
    rust = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    cmake = re.search(r"VERSION (\d+\.\d+)", (ROOT / "CMakeLists.txt").read_text())[1]
    needed = {"rust": rust, "cmake": cmake, "python": python["project"]["requires-python"].removeprefix(">=")}
    for requirement in python["project"]["dependencies"] + python["build-system"]["requires"]:
        name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
        needed[f"py-{name}"] = lowest
    assert needed.items() <= dict(re.findall(r'depends_on\("([\w-]+)@([\d.]+):', RECIPE)).items()


def test_the_recipe_and_the_manual_name_options_that_cmake_has():
    files = "".join(path.read_text() for path in ROOT.glob("cmake/*.cmake"))
    options = set(re.findall(r"\b(?:set|find_program)\((MILLPOND_\w+) ", files))
    assert set() < set(re.findall(r"MILLPOND_\w+", RECIPE)) <= options
    assert set(re.findall(r"MILLPOND_\w+", PAGE)) == options
