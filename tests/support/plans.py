"""Running `tender plan`, and reading what it prints."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "plans"
GB, TB, GIB = 10**9, 10**12, 2**30


def plan(tender, *inputs, **options):
    """Each of `inputs` is lines of `KEY=VALUE`, or several on a line with `;` between."""
    pairs = [pair.strip() for text in inputs for pair in text.replace(";", "\n").splitlines()]
    return tender.json("plan", *(f"--set={pair}" for pair in pairs if pair), **options)


def shown(text):
    """Equal to any number that rounds to this one."""
    decimals = len(text.partition(".")[2])
    return pytest.approx(float(text.replace(",", "")), abs=0.5001 * 10**-decimals)


def held(planned, kind):
    return sum(item["bytes"] for item in planned["capacity"]["items"] if item["kind"] == kind)


def line(planned, *components):
    lines = planned["budget"]["lines"]
    return sum(line["usd"] for line in lines if line["component"] in components)


def flags(planned):
    return {flag["kind"]: flag for flag in planned["flags"]}


def ranking(planned):
    return [option["option"] for option in planned["options"]]
