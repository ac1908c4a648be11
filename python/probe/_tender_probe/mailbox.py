"""The job's end of its link to the process that writes its deferred saves.

The two share memory, the arena, and a queue of orders. An order stays in the queue, with its
file open and leased, until that file is whole. So any new writer can finish what a dead one left.
"""

from __future__ import annotations

import array
import fcntl
import mmap
import os
import select
import socket
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The words at the arena's start, as `Word` in `crates/run/src/deferred/arena.rs` describes them.
IS_READY, ALLOWANCE, FINISHED_AT, BUSY, UNSYNCED, QUIET_UNTIL, SHARERS, WANTED, READABLE = range(9)
HAS_FAILED, UNRAISED = 9, 10
DATA_START = 4096
# The arena is mapped in windows of this size, as it grows.
WINDOW_BYTES = 256 << 20
MADV_POPULATE_READ = 22
PATIENCE_SECONDS = 5
# A job looks at its files, and rotates them, in the moment after a save.
QUIET_SECONDS = 0.1


class Mailbox:
    def __init__(self, folder: str) -> None:
        # A socket's path may have only 107 bytes, and PyTorch treats one that is not ASCII apart.
        self.whole_folder, self.folder = folder, f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"
        sending, self.queue, self.arena = connect(self.folder)
        self.sender = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=sending)
        self.sender.settimeout(None)
        self.id = os.fstat(self.arena).st_ino
        self.windows: list[tuple[mmap.mmap, Any]] = []
        # Where the arena's free part begins, how far it has pages, and how far they are mapped.
        self.position = self.warm = self.mapped = DATA_START
        # The size of the files that are in the queue together.
        self.queued = 0
        self.is_lost = False
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
        self.set(SHARERS, int(ranks) if ranks.isdigit() else 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.get(IS_READY) and time.monotonic() < deadline:
            time.sleep(0.001)

    def get(self, word: int) -> int:
        return int.from_bytes(os.pread(self.arena, 8, 8 * word), sys.byteorder)

    def set(self, word: int, value: int) -> None:
        os.pwrite(self.arena, value.to_bytes(8, sys.byteorder), 8 * word)

    def is_intact(self) -> bool:
        """A job may close every descriptor, and then open others by the same numbers."""
        try:
            self.is_lost = self.is_lost or os.fstat(self.arena).st_ino != self.id
        except OSError:
            self.is_lost = True
        return not self.is_lost

    def is_busy(self) -> bool:
        if not self.is_intact():
            return False
        poll = select.poll()
        poll.register(self.queue, select.POLLIN)
        return any(events == select.POLLIN for _, events in poll.poll(0))

    def has_writer(self) -> bool:
        try:
            fcntl.flock(self.arena, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.arena, fcntl.LOCK_UN)
        return False

    def take(self) -> None:
        """Until `give_back`, the writer does not free the arena's memory."""
        fcntl.lockf(self.arena, fcntl.LOCK_EX)
        if not self.is_busy():
            self.position, self.queued = DATA_START, 0
        self.warm = os.fstat(self.arena).st_blocks * 512
        if self.warm < self.mapped:
            self.mapped = DATA_START

    def give_back(self) -> None:
        fcntl.lockf(self.arena, fcntl.LOCK_UN)

    def room(self) -> int:
        """New pages take longer than the file would, so the writer adds them between saves."""
        return max(min(self.get(ALLOWANCE), self.warm) - self.position, 0)

    def want(self, size: int) -> None:
        self.set(WANTED, max(self.get(WANTED), size + size // 100 + DATA_START))

    def would_outlast_lease(self, size: int) -> bool:
        """With a file of this size queued. The writer reads back all that the job has written."""
        return self.queued + size - min(self.get(ALLOWANCE), self.warm) > self.get(READABLE)

    def add(self, data: Any) -> None:
        self.position += write_at(self.arena, data, self.position)

    def add_storage(self, storage: Any, start: int, count: int) -> int:
        """Copies up to `count` bytes, after any work queued on their device. Returns how many."""
        index, offset = divmod(self.position, WINDOW_BYTES)
        while len(self.windows) <= index:
            self.map_window()
        (memory, window), count = self.windows[index], min(count, WINDOW_BYTES - offset)
        if self.position + count > self.mapped:
            self.mapped = self.position + count
            first = offset - offset % mmap.PAGESIZE
            try:
                memory.madvise(MADV_POPULATE_READ, first, offset + count - first)
            except OSError:
                pass
        self.keep_writer_still()
        window[offset : offset + count].copy_(storage[start : start + count])
        self.position += count
        return count

    def map_window(self) -> None:
        start = len(self.windows) * WINDOW_BYTES
        os.ftruncate(self.arena, max(os.fstat(self.arena).st_size, start + WINDOW_BYTES))
        memory = mmap.mmap(self.arena, WINDOW_BYTES, offset=start)
        torch = sys.modules["torch"]
        with torch.device("cpu"):
            window = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self.windows.append((memory, window))

    def keep_writer_still(self) -> None:
        """Each write moves a file's time until the writer has put that back, so it stands still."""
        self.set(QUIET_UNTIL, int((time.monotonic() + QUIET_SECONDS) * 1e9))

    def post(self, order: bytes, files: list[int], size: int) -> None:
        self.queued += size + len(order)
        self.want(self.queued)
        place = f"{self.position} {len(order)}".encode()
        self.add(order)
        self.keep_writer_still()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))
        try:
            self.sender.sendmsg([place], [rights], socket.MSG_DONTWAIT)
        except OSError:
            # The queue is full, or the user has too many files in queues.
            self.wait()
            self.sender.sendmsg([place], [rights], socket.MSG_DONTWAIT)

    def wait(self, until_synced: bool = False) -> None:
        """Returns when every file that was posted is whole."""
        while self.is_busy():
            self.set(QUIET_UNTIL, 0)
            self.rescue()
            time.sleep(0.002)
        while until_synced and self.is_intact() and self.get(UNSYNCED) and self.has_writer():
            time.sleep(0.002)

    def rescue(self) -> None:
        """If the writer has died, runs another until the queue is empty."""
        if not self.is_busy() or self.has_writer():
            return
        streams = [(os.POSIX_SPAWN_DUP2, self.queue, 0), (os.POSIX_SPAWN_DUP2, self.arena, 1)]
        try:
            program, words = (
                os.environ["TENDER_PROBE_WRITER"],
                ["save-writer", self.whole_folder, "once"],
            )
            os.waitpid(os.posix_spawn(program, words, {}, file_actions=streams), 0)
        except (OSError, KeyError):
            pass
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.is_busy() and not self.has_writer():
            if time.monotonic() > deadline:
                print("warning: Tender was killed, and a save is left unfinished", file=sys.stderr)
                self.close()
            time.sleep(0.01)

    def close(self) -> None:
        if self.is_intact():
            self.is_lost = True
            for descriptor in (self.sender.detach(), self.queue, self.arena):
                os.close(descriptor)
        self.windows.clear()


def connect(folder: str) -> tuple[int, int, int]:
    """Asks `tender run` for the two ends of a queue, and an arena."""
    found = array.array("i")
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(PATIENCE_SECONDS)
        line.connect(f"{folder}/socket")
        room = socket.CMSG_LEN(3 * found.itemsize)
        found.frombytes(line.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)[1][0][2])
    sending, queue, arena = found
    return sending, queue, arena


def write_at(file: int, data: Any, offset: int) -> int:
    view, done = memoryview(data).cast("B"), 0
    while done < len(view):
        done += os.pwrite(file, view[done:], offset + done)
    return done
