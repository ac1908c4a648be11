"""Reading what the command and the package offer. As a script, it rewrites what is made from that:
the command reference, and the record of the interface, to which it only adds."""

import dataclasses
import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

from support import tour
from support.command import Tender
from support.frozen import FROZEN

REFERENCE = Path(__file__).parents[2] / "docs/reference/commands.md"
RECORD = FROZEN / "interface.txt"
KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}
KINDS |= {list: "array", dict: "object"}
ENTRY = re.compile(r"^ {2,6}[-<\[].*\n(?: {7,}.*\n)*", re.MULTILINE)
SHARES_OPTIONS = {f"tender report {name}": f"tender {name}" for name in ("audit", "plan")}
SHARES_OPTIONS |= dict.fromkeys(("tender estate", "tender report estate"), "tender audit")


def helps(*command):
    """Each command's words and help, its subcommands' too."""
    text = subprocess.check_output(["tender", *command, "-h"], text=True, env=tour.PLAIN)
    yield " ".join(["tender", *command]), text
    listed = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    if not command:
        listed = text.partition("\nOptions:\n")[0]
    for name in re.findall(r"^  (?!help )(\w+)", listed, re.MULTILINE):
        yield from helps(*command, name)


def without_shared(text, other):
    """The arguments and options of a help that another does not have."""
    known = {" ".join(entry.split()) for entry in ENTRY.findall(other)}
    text = ENTRY.sub(lambda entry: entry[0] * (" ".join(entry[0].split()) not in known), text)
    return re.sub(r"^[A-Z].*:\n\n", "", text, flags=re.MULTILINE)


def reference():
    texts = dict(helps())
    ref = re.search(r"A version: (.*?=METRIC)\n", texts["tender get"], re.DOTALL)[1].split()
    parts = [
        "# Commands\n\nThis page is made from the command's own help, by `scripts/interface`.\n"
        f"A `REF` is a version: {' '.join(ref)}.\n"
    ]
    for command, text in texts.items():
        note = ""
        if like := SHARES_OPTIONS.get(command):
            text = without_shared(text, texts[like])
            note = f"It also takes those options of `{like}` that apply.\n\n"
        if command != "tender":
            text = re.sub(r"\nGlobal options:\n(  .*\n)+|  -h, --help .*\n", "", text)
            text = re.sub(r"A version: " + r"\s+".join(map(re.escape, ref)), "A version", text)
        lines = "\n".join(line.rstrip() for line in text.replace("Options:\n\n", "").split("\n"))
        parts.append(f"## `{command}`\n\n{note}```text\n{lines.strip()}\n```\n")
    return "\n".join(parts)


def flags():
    for command, text in helps():
        yield command
        arguments = text.partition("\nArguments:\n")[2].partition("\n\n")[0]
        for at, argument in enumerate(re.findall(r"^  ([<\[]\S+)", arguments, re.MULTILINE), 1):
            yield f"{command} argument {at}"
            yield from [f"{command} argument {at} is optional"] * argument.startswith("[")
            yield from [f"{command} argument {at} repeats"] * argument.endswith("...")
        for option in re.split(r"\n(?= {2,6}-)", text)[1:]:
            short, flag, value = re.match(r" *(?:(-\w), )?(--[\w-]+)( <)?", option).groups()
            if command == "tender" or flag not in ("--help", "--pool", "--json"):
                yield from (
                    f"{command} {own}{' VALUE' * bool(value)}" for own in (short, flag) if own
                )
            choices = re.search(r"\[possible values: (.*?)\]", " ".join(option.split()))
            yield from (
                f"{command} {flag} {it}" for it in (choices[1].split(", ") if choices else ())
            )


def fields(value, path=""):
    """A null shows only that the field is there."""
    yield from [path] * bool(path)
    if value is not None:
        yield f"{path or '.'} is {KINDS[type(value)]}"
    # The ends of a plan's range have the plan's own fields.
    if isinstance(value, dict) and path not in (".range.low", ".range.high"):
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def python_api():
    import tender

    for name in tender.__all__:
        thing = getattr(tender, name)
        yield f"python {name}"
        if inspect.isfunction(thing):
            for at, one in enumerate(inspect.signature(thing).parameters.values(), 1):
                yield f"python {name} keyword {one.name}"
                yield from [f"python {name} argument {at} {one.name}"] * (
                    one.kind != one.KEYWORD_ONLY
                )
                yield from [f"python {name} {one.name}={one.default!r}"] * (
                    one.default is not one.empty
                )
        elif dataclasses.is_dataclass(thing):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
        elif inspect.isclass(thing):
            yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-1])


def offered(folder):
    """One fact on each line."""
    facts = {*flags(), *python_api()}
    for label, result in tour.results(Tender(folder, TENDER_POOL=str(folder / "pool"))):
        if isinstance(result, set):
            facts |= {f"{label} {fact}" for fact in result}
        else:
            facts |= {f"{label} --json {field}" for field in fields(json.loads(result))}
    # A field that has a type needs no line of its own.
    return facts - {fact.rpartition(" is ")[0] for fact in facts if " --json " in fact}


def recorded():
    return set(RECORD.read_text().splitlines()) if RECORD.exists() else set()


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    with tempfile.TemporaryDirectory() as scratch:
        facts = recorded() | offered(Path(scratch))
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
