"""The wheel, installed outside the checkout, runs the main job."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import pytest
from support.command import Tender, need_program
from support.jobs import need_modules, plain_checkpoint
from support.trees import write

ROOT = Path(__file__).parents[1]

JOB = """
import pathlib, tender
out = pathlib.Path("out")
step = 1 + max((int(path.stem[5:]) for path in out.glob("ckpt_*.pt")), default=0)
with tender.waiting("data"):
    (out / f"ckpt_{step}.pt").write_bytes(pathlib.Path(f"data/{step}").read_bytes())
raise SystemExit(step == 1)
"""

READER = """
import fsspec
print(fsspec.open("tender://corpus/text", "r").open().read())
import tender
print(tender.__file__, *(version.step for version in tender.list("sft")))
"""


def test_an_installed_wheel_stores_resumes_and_bills_a_run(tmp_path):
    need_modules("hatchling")
    need_program("cargo")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    build = [*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(build, check=True, env=os.environ | {"TENDER_CARGO": "build --all-targets"})
    (wheel,) = tmp_path.glob("tender_ml-*-cp310-abi3-*.whl")
    names = {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    assert {"LICENSE", "py.typed", "_native.pyi"} <= names

    place = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", place], check=True)
    subprocess.run([*pip, "--python", place, "install", *offline, wheel], check=True)
    wheel.unlink()
    (packages,) = place.glob("lib/python*/site-packages")
    (packages / "fsspec").symlink_to(Path(fsspec.__file__).parent)

    tender = Tender(tmp_path, PATH=f"{place}/bin:/usr/bin:/bin")
    files = {"text": "four"} | {str(step): plain_checkpoint(step) for step in (1, 2)}
    tender("put", write(tmp_path / "corpus", files), "corpus")
    for status in (1, 0):
        run = ["run", "--name=sft", "--out=out", "--data=corpus:data", "--", "python", "-c", JOB]
        assert "Bill for sft" in tender(*run, status=status).stderr
        shutil.rmtree(tmp_path / "out")
    read = subprocess.check_output(["python", "-c", READER], env=tender.variables, cwd=tmp_path)
    assert read.decode().split() == ["four", f"{packages}/tender/__init__.py", "1", "2"]
    shutil.rmtree(place)


def test_bash_completes_commands_and_flags(tender):
    script = tender("completions", "bash").stdout
    script += "COMP_WORDS=(tender run --keep-); COMP_CWORD=2; _tender tender --keep- run\n"
    script += 'echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=script, text=True) == "--keep-optimizer\n"


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_completions(tender, shell):
    assert "keep-optimizer" in tender("completions", shell).stdout
