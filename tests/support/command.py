"""The `tender` command, on a machine of its own: a scratch home and no inherited settings."""

import json
import os
import shutil
import subprocess

import pytest

from support.servers import S3_VARIABLES

FOREIGN = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_", "TENCENT", "TENDER_", "XDG_", "PYTHONPATH")


def need(present, what):
    """Skips a test that lacks something, except in CI, where that is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def need_program(name):
    need(shutil.which(name), name)


class Tender:
    def __init__(self, folder, **variables):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN)}
        own = {"HOME": str(self.home), "NO_PROXY": "127.0.0.1", "TENDER_RETRY_SECONDS": "2"}
        self.variables = {**inherited, **S3_VARIABLES, **own, **variables}

    def start(self, *arguments, variables=None, **options):
        options = {"cwd": self.folder, "env": {**self.variables, **(variables or {})}, **options}
        return subprocess.Popen(["tender", *map(os.fspath, arguments)], **options)

    def __call__(self, *arguments, status=0, variables=None, text=True, timeout=300, **options):
        """Runs it to its end, and checks its exit status unless that is None."""
        options = {"cwd": self.folder, "env": {**self.variables, **(variables or {})}, **options}
        command = ["tender", *map(os.fspath, arguments)]
        done = subprocess.run(command, capture_output=True, text=text, timeout=timeout, **options)
        assert status is None or done.returncode == status, (command, done.returncode, done.stderr)
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)
