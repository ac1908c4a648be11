"""Sixteen writers and two tidiers on one MinIO pool, killed at random."""

import concurrent.futures
import json
import random
import subprocess
import threading
import time

from support import servers
from support.command import Tender
from support.trees import noise, snapshot, write

WRITERS, VERSIONS_EACH, NAMES = 16, 3, ["a", "b", "c"]
KILL_CHANCE, REMOVE_CHANCE = 0.4, 0.45
# Few enough that versions share them, and that one is often dead just as a writer wants it.
BLOCKS = [noise(40_000, seed) for seed in range(24)]
# How many tidies take every writer for dead, as one with a wrong clock would.
HARSH_TIDIES = 3


class Client:
    """One machine, whose commands are killed at random."""

    def __init__(self, folder, pool, seed):
        self.tender = Tender(folder / f"client-{seed}", TENDER_POOL=pool, TENDER_RETRY_SECONDS="20")
        self.seed, self.random = seed, random.Random(seed)
        self.kills, self.seconds = 0, {}

    def attempt(self, verb, *arguments):
        """The command's result, or None if it was killed or a tidy took its lease."""
        # A kill falls anywhere within the time that this command last took.
        delay = self.random.random() * self.seconds.get(verb, 1)
        doomed, start = self.random.random() < KILL_CHANCE, time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.tender.start(verb, *arguments, "--json", **pipes) as process:
            try:
                output, errors = process.communicate(timeout=delay if doomed else 300)
            except subprocess.TimeoutExpired:
                process.kill()
                assert doomed, f"{verb} hangs"
                self.kills += 1
                return None
        if process.returncode == 1 and "pool changed meanwhile" in errors and "lease" in errors:
            return None
        assert process.returncode == 0, (verb, arguments, errors)
        assert "warning" not in errors
        self.seconds[verb] = time.monotonic() - start
        return json.loads(output)


class Writer(Client):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        # By the text of their `id` file; and that text, by the ref that `put` gave.
        self.sources, self.acknowledged = {}, {}
        self.asked_to_remove, self.removed = set(), set()

    def work(self):
        for turn in range(VERSIONS_EACH):
            identity = f"{self.seed}-{turn}"
            files = {f"block-{n}": BLOCKS[n] for n in self.random.sample(range(len(BLOCKS)), 5)}
            files |= {"id": identity, "own": noise(20_000, identity)}
            source = self.sources[identity] = write(self.tender.folder / identity, files)
            name = self.random.choice(NAMES)
            while not (stored := self.attempt("put", source, name)):
                pass
            ref = stored["ref"]
            self.acknowledged[ref] = identity
            self.tender("get", ref, "got", "--replace")
            assert snapshot(self.tender.folder / "got") == snapshot(source)
            if self.random.random() < REMOVE_CHANCE:
                self.asked_to_remove.add(ref)
                if self.attempt("rm", ref, "--now"):
                    self.removed.add(ref)


class Tidier(Client):
    def work(self, stop, harsh_left):
        while not stop.is_set():
            harsh = harsh_left > 0 and self.random.random() < 0.5
            harsh_left -= harsh
            self.attempt("tidy", "--apply", *["--abandoned-after", "0"] * harsh)


def storm(writers, tidiers):
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(len(writers) + len(tidiers)) as threads:
        tidying = [threads.submit(tidiers[0].work, stop, HARSH_TIDIES)]
        tidying += [threads.submit(tidier.work, stop, 0) for tidier in tidiers[1:]]
        writing = [threads.submit(writer.work) for writer in writers]
        concurrent.futures.wait(writing)
        stop.set()
        for job in writing + tidying:
            job.result()


def test_acknowledged_versions_survive_kills_and_tidies_and_no_garbage_remains(
    minio, bucket, tmp_path
):
    pool = f"s3://{bucket}/pool?endpoint={minio}"
    tender = Tender(tmp_path, TENDER_POOL=pool)
    tender("init")
    writers = [Writer(tmp_path, pool, seed) for seed in range(WRITERS)]
    tidiers = [Tidier(tmp_path, pool, WRITERS + seed) for seed in range(2)]
    storm(writers, tidiers)
    assert sum(writer.kills for writer in writers) > 0

    sources = {k: v for writer in writers for k, v in writer.sources.items()}
    acknowledged = {k: v for writer in writers for k, v in writer.acknowledged.items()}
    assert len(acknowledged) == WRITERS * VERSIONS_EACH, "two writers were given one ref"

    tender("tidy", "--apply", "--abandoned-after", "0")
    assert tender("tidy", "--abandoned-after", "0").stdout == "nothing to tidy\n"

    listed = {row["ref"] for name in NAMES for row in tender.json("ls", name)}
    assert listed >= set(acknowledged).difference(*(w.asked_to_remove for w in writers))
    assert all(listed.isdisjoint(writer.removed) for writer in writers)
    # A writer that was killed after its commit leaves a version too, which must be as whole.
    for ref in listed:
        tender("get", ref, "got", "--replace")
        identity = (tmp_path / "got/id").read_text()
        assert identity == acknowledged.get(ref, identity)
        assert snapshot(tmp_path / "got") == snapshot(sources[identity])
    assert tender.json("verify", "--deep")["versions"] == len(listed)

    s3 = servers.s3_client(minio)
    assert s3.list_objects_v2(Bucket=bucket, Prefix="pool/objects/")["KeyCount"] > 0
    tender("rm", *listed, "--now")
    tender("tidy", "--apply")
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    keys = pages.search("Contents[].Key")
    assert [key for key in keys if not key.startswith(("pool/journal/", "pool/summary/"))] == []
    assert servers.unfinished_uploads(s3, bucket) == set()
