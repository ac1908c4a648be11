"""The examples on a page of the manual, and a reader who types them in."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support.frameworks import PATIENCE, VARIABLES
from support.servers import wait_until
from support.trees import write

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# (\w+\.\w+)\n")


class Page:
    """A block that starts with `# NAME.EXT` is written to that file. The others are in `blocks`.

    `changes` replace the page's places and sizes with the test's, and each must be on the page.
    """

    def __init__(self, tender, name, changes=None):
        text = (ROOT / "docs" / name).read_text()
        for there, here in (changes or {}).items():
            assert there in text
            text = text.replace(there, here)
        self.tender, self.files, self._blocks = tender, {}, {}
        for language, block in BLOCK.findall(text):
            if file := FILE.match(block):
                self.files[file[1]] = block
            else:
                self._blocks.setdefault(language, []).append(block)
        write(tender.folder, self.files)
        tender.variables |= VARIABLES | {"PYTHONPATH": str(ROOT / "python")}

    def blocks(self, language):
        return self._blocks[language]

    def _options(self):
        return {"cwd": self.tender.folder, "env": self.tender.variables, "text": True}

    def _run(self, *command):
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE, **self._options())
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def bash(self, *scripts):
        return self._run("bash", "-ec", "".join(scripts))

    def python(self, *programs):
        return self._run(sys.executable, "-c", "\n".join(programs))

    @contextlib.contextmanager
    def terminal(self, script):
        """Runs a script that does not end by itself. None of it outlives the block."""
        log = self.tender.folder / "terminal.log"
        with log.open("w") as stream:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": stream}
            process = subprocess.Popen(
                ["bash", "-ec", script], start_new_session=True, **streams, **self._options()
            )
        try:
            yield Terminal(process, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Terminal:
    def __init__(self, process, log):
        self.process = process
        self.shown = log.read_text

    def wait_for(self, words):
        wait_until(
            lambda: words in self.shown() or self.process.poll() is not None, words, PATIENCE
        )
        assert words in self.shown(), self.shown()

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        self.process.wait(PATIENCE)
