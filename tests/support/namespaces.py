"""Running the command in namespaces of its own, as a container does."""

import copy
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.command import need, need_program
from support.trees import write

FIRST_PROCESS = "unshare --map-root-user --pid --fork --mount-proc"
OWN_MOUNTS = "unshare --map-root-user --mount"


def inside(tender, unshare, set_up="true"):
    """The same machine, where the command runs in new namespaces after a line of shell."""
    need_program("unshare")
    works = subprocess.run([*unshare.split(), "true"], capture_output=True).returncode == 0
    need(works, "support for user namespaces")
    script = shlex.quote(f'{set_up} && exec "$0" "$@"')
    program = shlex.quote(shutil.which("tender"))
    folder = Path(tempfile.mkdtemp(dir=tender.folder))
    write(folder, {"tender": f'#!/bin/sh\nexec {unshare} sh -c {script} {program} "$@"\n'})
    (folder / "tender").chmod(0o755)
    contained = copy.copy(tender)
    contained.variables = {**tender.variables, "PATH": f"{folder}:{tender.variables['PATH']}"}
    return contained
