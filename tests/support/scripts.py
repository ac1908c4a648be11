"""Python programs that import the package, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import tender as package

from support.frameworks import VARIABLES


def python(tender, code, *arguments, status=0, timeout=300, **variables):
    """Runs the code as `job.py` on that machine, and checks its exit status."""
    (job := tender.folder / "job.py").write_text(code)
    own = {"PYTHONPATH": str(Path(package.__file__).parents[1]), **variables}
    options = {"env": tender.variables | VARIABLES | own, "cwd": tender.folder}
    command = [sys.executable, job, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stderr
    return done
