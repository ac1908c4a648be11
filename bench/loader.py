"""Reads files as a training job does, and prints how long that took."""

import mmap
import multiprocessing
import os
import queue
import random
import sys
import threading
import time

WORKERS = 4
BATCH_BYTES = 8 << 20
BATCHES_QUEUED = 4


def files_in(folder: str) -> list[str]:
    found = sorted(f"{above}/{name}" for above, _, names in os.walk(folder) for name in names)
    random.Random(0).shuffle(found)
    return found


def in_order(path: str) -> None:
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def touch_pages(path: str, worker: int) -> None:
    """All of them, starting from its own quarter."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        starts = list(range(0, len(mapped), 1 << 20))
        first = len(starts) * worker // WORKERS
        for start in starts[first:] + starts[:first]:
            mapped[start : start + (1 << 20) : mmap.PAGESIZE]


def read_each(paths: list[str], buffering: int) -> None:
    for path in paths:
        with open(path, "rb", buffering=buffering) as file:
            file.read()


def train(folder: str, rate: float) -> float:
    """Returns the time spent computing, which is a sleep for each batch."""
    batches: queue.Queue[int] = queue.Queue(BATCHES_QUEUED)

    def load() -> None:
        buffer = bytearray(BATCH_BYTES)
        for path in files_in(folder):
            with open(path, "rb") as file:
                while count := file.readinto(buffer):
                    batches.put(count)
        batches.put(0)

    threading.Thread(target=load).start()
    computed = 0.0
    while count := batches.get():
        time.sleep(count / rate)
        computed += count / rate
    return computed


def main(how: str, path: str, rate: str = "") -> None:
    start, forks = time.perf_counter(), multiprocessing.get_context("fork")
    workers = []
    if how == "train":
        print(100 * train(path, float(rate)) / (time.perf_counter() - start))
        return
    if how == "in-order":
        in_order(path)
    elif how == "mapped":
        workers = [forks.Process(target=touch_pages, args=(path, n)) for n in range(WORKERS)]
    else:
        paths, buffering = files_in(path), 0 if how == "unbuffered" else -1
        workers = [
            forks.Process(target=read_each, args=(paths[n::WORKERS], buffering))
            for n in range(WORKERS)
        ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(time.perf_counter() - start)
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
