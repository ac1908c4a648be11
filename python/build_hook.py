"""Puts the command and the Python extension in one wheel, from one `cargo build`.

`TENDER_CARGO` replaces `build --release`. With it `scripts/wheel` links for an old C library, and
the tests pack the build that they have.
"""

import json
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PYTHON = "cp310-abi3"


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which("cargo"):
            raise SystemExit("Tender is built with Rust 1.95 or later, and cargo is not on PATH")
        words = shlex.split(os.environ.get("TENDER_CARGO", "build --release"))
        build = ["cargo", *words, "--locked", "--message-format=json-render-diagnostics"]
        messages = map(json.loads, subprocess.check_output(build, cwd=self.root).splitlines())
        built = {
            message["target"]["name"]: message["filenames"][0]
            for message in messages
            if message["reason"] == "compiler-artifact" and not message["profile"]["test"]
        }
        build_data["shared_scripts"] = {built["tender"]: "tender"}
        extension = "tender/_native.abi3.so"
        if version == "editable":
            link = Path(self.root, "python", extension)
            link.unlink(missing_ok=True)
            link.symlink_to(built["tender_native"])
        else:
            build_data["force_include"] = {built["tender_native"]: extension}
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"{PYTHON}-{platform}"}
