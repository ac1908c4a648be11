"""Imports go one way, between crates and between the files of a crate."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATH = re.compile(r"\b(crate|super(?:::super)*)::([\w:]*)(\{[^;]*\})?")


def test_crates_import_what_the_architecture_says():
    rows = re.findall(
        r"^\| `(\w+)`.*\|(.*)\|$", (ROOT / "ARCHITECTURE.md").read_text(), re.MULTILINE
    )
    said = {crate: set(re.findall(r"`(\w+)`", imports)) for crate, imports in rows}
    found = {}
    for manifest in ROOT.glob("crates/*/Cargo.toml"):
        needs = manifest.read_text().partition("[dependencies]")[2].partition("\n[")[0]
        found[manifest.parent.name] = set(re.findall(r"^tender-(\w+)", needs, re.MULTILINE))
    assert found | {"cli": set()} == said


def modules_of(crate):
    """Each file's code without its comments and tests, by its module's path."""
    modules = {}
    for file in (crate / "src").rglob("*.rs"):
        parts = file.relative_to(crate / "src").with_suffix("").parts
        path = tuple(part for part in parts if part not in ("mod", "lib", "main"))
        code = file.read_text().partition("#[cfg(test)]\nmod tests {")[0]
        if "tests" not in path:
            modules[path] = re.sub(r"//.*", "", code)
    return modules


def paths_in(module, code):
    for start, middle, names in PATH.findall(code):
        base = () if start == "crate" else module[: -start.count("super")]
        ends = re.findall(r"(?:^\{|,)\s*([\w:]+)", re.sub(r"(?<=::)\{[^{}]*\}", "", names))
        yield from ((*base, *(middle + end).split("::")) for end in ends or [""])


def owner(path, modules):
    """The module that defines an item, through those that export it again."""
    module = max((path[:at] for at in range(len(path) + 1) if path[:at] in modules), key=len)
    name = path[len(module) :][:1]
    for child, names in re.findall(r"\buse (?:self::)?(\w+)::([^;]*);", modules[module]):
        if name and (*module, child) in modules and name[0] in re.findall(r"\w+", names):
            return owner((*module, child, *name), modules)
    return module


@pytest.mark.parametrize("crate", sorted(ROOT.glob("crates/*")), ids=lambda crate: crate.name)
def test_a_crates_files_import_one_way(crate):
    """A module and the files inside it may use each other."""
    modules, imports = modules_of(crate), {}
    for module, code in modules.items():
        used = {owner(path, modules) for path in paths_in(module, code)}
        imports[module] = {it for it in used if it[: len(module)] != module[: len(it)]}
    assert any(imports.values()) or len(modules) < 7
    graphlib.TopologicalSorter(imports).prepare()
