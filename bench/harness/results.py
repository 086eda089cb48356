"""What was measured, as a file for each suite. After each section's line of JSON come those of its rows."""

import json
import os
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.rows import Row

# With their headings, in the page's order.
SUITES = {
    "node": "One node",
    "cluster": "Several servers",
    "transactions": "Transactions",
    "staging": "Staging and streaming",
    "tables": "Tables",
    "files": "Files",
    "replay": "Message logging",
    "torch": "PyTorch",
    "scale": "Ten times the work",
}


@dataclass
class Section:
    machine: str
    rounds: int
    # Those that differ from their defaults.
    options: str = ""
    failure: str = ""
    rows: list[Row] = field(default_factory=list)


def machine(disk: Path) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    kind = "a virtual machine" if "hypervisor" in cpu.get("flags", "") else "a machine"
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu.get('model name', os.uname().machine)}"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    file_system = subprocess.check_output(["df", "--output=fstype", disk], text=True).split()[-1]
    return f"{kind} with {cores}, {memory / (1 << 30):.0f} GiB and {file_system}"


def load(folder: Path, suite: str) -> dict[str, Section]:
    path, sections = folder / f"{suite}.jsonl", {}
    for fields in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if name := fields.pop("section", None):
            section = sections[name] = Section(**fields)
        else:
            section.rows.append(Row(**fields))
    return sections


def save(folder: Path, suite: str, sections: dict[str, Section]) -> None:
    lines = []
    for name, section in sections.items():
        head = {"section": name} | asdict(section)
        lines += [head, *head.pop("rows")]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{suite}.jsonl").write_text("".join(map(_line, lines)))


def _line(fields: dict[str, object]) -> str:
    kept = {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in fields.items()
        if value or name == "value"
    }
    return json.dumps(kept, ensure_ascii=False) + "\n"
