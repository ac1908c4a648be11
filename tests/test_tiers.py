"""Moving versions between folders, MinIO and the archive classes of moto and Azurite."""

import datetime
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
from support import gcs_fake, jobs, other_servers, servers
from support import proxy as faults
from support.forge import reader
from support.jobs import NOT_STARTED, RUN, running, stored, wait_for_step
from support.pools import (
    DAY,
    actions,
    age,
    apply_settings,
    assert_reads_back,
    checkpoint,
    put,
    stored_bytes,
    tidy_as_predicted,
)
from support.proxy import Proxy
from support.trees import noise, snapshot, write

SIZE = 1_000_000


def tier(name, url, **keys):
    lines = [f'{key} = "{value}"\n' for key, value in {"url": url, **keys}.items()]
    return f"[tier.{name}]\n" + "".join(lines)


def move(to, condition='after = "0"', name="*"):
    return f'[[rule]]\nname = "{name}"\nmove = {{ to = "{to}", {condition} }}\n'


def tiers(tender, name):
    return ["+".join(row["tiers"]) for row in tender.json("ls", name)]


def is_pack_upload(request):
    return request.method == "PUT" and request.path.endswith("pack")


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def hdd(disk):
    return tier("hdd", disk, usd_per_tb_month=8)


@pytest.fixture(scope="module")
def moto():
    jobs.need_modules("moto", "flask")
    with other_servers.moto() as endpoint:
        yield endpoint


@pytest.fixture
def glacier(moto):
    """A proxy to a new bucket, with its URL and a way to ask for its objects' classes."""
    s3, name = servers.s3_client(moto), f"test-{uuid.uuid4().hex[:12]}"
    s3.create_bucket(Bucket=name)

    def classes():
        rows = s3.list_objects_v2(Bucket=name)["Contents"]
        return {row["Key"]: row["StorageClass"] for row in rows}

    with Proxy(moto) as proxy:
        proxy.url, proxy.classes = f"s3://{name}/cold store?endpoint={proxy.endpoint}", classes
        yield proxy


def test_versions_go_down_by_age_from_a_folder_to_minio_and_come_back(
    tender, pool, disk, hdd, minio, bucket
):
    places = hdd + tier("cloud", f"s3://{bucket}/p?endpoint={minio}", usd_per_tb_month=4)
    apply_settings(tender, places + move("hdd", 'after = "7d"') + move("cloud", 'after = "30d"'))
    sources = []
    for days in (25, 10, 0):
        sources.append(put(tender, "data", {"a": noise(SIZE, days), "b/c": f"{days}"}))
        age(pool, days * DAY)
    plan = tender.json("tidy", "--apply")["plan"]
    assert [(one["refs"], one["to"], one["rule"]) for one in plan["actions"]] == [
        (["data@1"], "cloud", "after 30d"),
        (["data@2"], "hdd", "after 7d"),
    ]
    assert tiers(tender, "data") == ["cloud", "hdd", "home"]
    assert [stored_bytes(pool), stored_bytes(disk)] == pytest.approx([SIZE, SIZE], rel=0.01)
    assert tender("tidy").stdout == "nothing to tidy\n"
    for number, source in enumerate(sources, 1):
        assert_reads_back(tender, f"data@{number}", source)
    assert tender.json("verify", "--deep")["read_bytes"] > 3 * SIZE
    subprocess.run([sys.executable, reader.__file__, pool, "data@2", disk / "read"], check=True)
    assert snapshot(disk / "read") == snapshot(sources[1])

    said = tender("settings", "apply", "-", input=hdd, status=1).stderr
    assert "the tier cloud has packs" in said
    apply_settings(tender, places)
    tender("tidy", "--apply")
    apply_settings(tender, "[tidy]")
    listed = servers.s3_client(minio).list_objects_v2(Bucket=bucket)["Contents"]
    assert ([row["Key"].split("/")[-1] for row in listed], stored_bytes(disk)) == (["README"], 0)
    assert_reads_back(tender, "data@1", sources[0])


def test_a_shared_chunk_stays_as_warm_as_its_warmest_user(tender, pool, disk, hdd):
    shared = {"shared": noise(SIZE)}
    old = put(tender, "old", {**shared, "own": noise(2 * SIZE, 1), "dead": noise(SIZE, 2)})
    (old / "dead").unlink()
    tender("put", old, "old")
    tender("rm", "old@1", "--now")
    new = put(tender, "new", shared)
    apply_settings(tender, hdd + move("hdd", name="old"))
    tidy_as_predicted(tender, pool, disk)
    assert (tiers(tender, "old"), tiers(tender, "new")) == (["hdd+home"], ["home"])
    assert [stored_bytes(pool), stored_bytes(disk)] == pytest.approx([SIZE, 2 * SIZE], rel=0.01)

    # A new user of cold chunks shares them, and the next tidy brings them up.
    assert tender.json("put", old, "newer")["added_bytes"] < 2000
    [action] = tender.json("tidy", "--apply")["plan"]["actions"]
    assert (action["to"], action["saving_usd_per_month"] < 0) == ("home", True)
    assert stored_bytes(disk) == 0
    assert_reads_back(tender, "old", old)
    assert_reads_back(tender, "new", new)


def test_the_last_read_moves_data_down_and_a_read_brings_it_up(tender, pool, hdd):
    for name in ("read", "unread"):
        put(tender, name, {"a": noise(SIZE, name)})
    before = snapshot(pool)
    tender("get", "read", "first")
    assert snapshot(pool) == before
    age(pool, 100 * DAY)
    apply_settings(tender, hdd + move("hdd", 'unread_for = "14d"'))
    # Nothing is known of the reads before the rule.
    assert tender("tidy").stdout == "nothing to tidy\n"
    age(pool, 10 * DAY)
    tender("get", "read", "second")
    age(pool, 10 * DAY)
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("move", "unread@1")]
    tender("cat", "unread", text=False)
    tender("tidy", "--apply")
    assert tiers(tender, "unread") == ["home"]


def test_putting_a_rule_off_does_not_pay_to_move_data_back(tender, hdd):
    put(tender, "data", {"a": noise(SIZE)})
    apply_settings(tender, hdd + move("hdd"))
    tender("tidy", "--apply")
    apply_settings(tender, hdd + move("hdd", 'after = "60d"'))
    assert tender("tidy").stdout == "nothing to tidy\n"


def test_a_run_moves_when_it_has_finished_and_is_billed_at_its_new_price(tender, hdd):
    prices = "[tier.home]\nusd_per_tb_month = 800\n"
    apply_settings(tender, prices + hdd + move("hdd", "finished = true"))
    with running(tender) as job:
        job.write(checkpoint(1, SIZE), "checkpoint-1")
        wait_for_step(tender, 1)
        assert tender("tidy").stdout == "nothing to tidy\n"
        job.die()
    assert tender("tidy").stdout == "nothing to tidy\n"
    with running(tender) as job:
        job.load(1)
        job.end()
    before = tender.json("cost", RUN)["usd_per_month"]
    plan = tender.json("tidy", "--apply")["plan"]
    after = tender.json("cost", RUN)["usd_per_month"]
    assert before - after == pytest.approx(plan["saving_usd_per_month"], rel=0.001)
    assert after < before / 50
    jobs.lose_machine(tender)
    with running(tender, "--again") as job:
        assert jobs.holds(tender.folder / "out/checkpoint-1", checkpoint(1, SIZE))
        job.end()


def through_an_archive(tender, settings, classes, archive_class):
    """Archives a version, and gets it back. Returns what `get` said first."""
    source = put(tender, "data", {"a": noise(SIZE), "b": noise(25 * SIZE, 1)})
    apply_settings(tender, settings + move("ice", name="data"))
    tender("tidy", "--apply")
    assert [own for key, own in classes().items() if key.endswith(".pack")] == [archive_class] * 2
    assert tiers(tender, "data") == ["ice"]
    assert len(tender.json("files", "data")) >= 2

    said = tender("get", "data", "got", status=1).stderr
    assert "26.0 MB of data@1 is archived" in said and "tender thaw data@1" in said
    variables = tender.variables | {"PYTHONPATH": str(Path(__file__).parents[1] / "python")}
    for call in ("get('data', 'got')", "path('data')"):
        command = [sys.executable, "-c", f"import tender; tender.{call}"]
        done = subprocess.run(command, env=variables, cwd=tender.folder, capture_output=True)
        assert b"26.0 MB of data@1 is archived. A thaw" in done.stderr
    assert not list(tender.folder.glob("*got*"))
    assert "is archived. A thaw" in tender("cat", "data", "a", status=1).stderr
    checked = tender.json("verify", "--deep")
    assert (checked["damaged"], checked["archived_bytes"] > 26 * SIZE) == ([], True)
    assert tender.json("thaw", "data", "--dry-run")["readable"] is False
    # A new version cannot lean on the archive.
    small = put(tender, "other", {"a": noise(SIZE)}, "--base", "data")
    assert_reads_back(tender, "other", small)

    assert tender("thaw", "data", "--wait").stdout.endswith("data@1 can be read\n")
    assert_reads_back(tender, "data", source)
    assert tender.json("verify", "--deep")["archived_bytes"] == 0
    assert tender.json("tidy", "--apply")["plan"]["actions"] == []
    apply_settings(tender, settings)
    tender("tidy", "--apply")
    assert tiers(tender, "data") == ["home"]
    assert not [key for key in classes() if key.endswith(".pack")]
    assert_reads_back(tender, "data", source)
    return said


def test_a_version_goes_through_s3_glacier_and_comes_back_whole(tender, glacier):
    settings = tier("ice", glacier.url, **{"class": "DEEP_ARCHIVE", "thaw_for": "3d"})
    said = through_an_archive(tender, settings, glacier.classes, "DEEP_ARCHIVE")
    # 0.0242 GiB at 0.02, two requests at 0.10 a thousand, and three days at 0.023 a month.
    assert "A thaw for 3 days costs $0.00074 and up to 12.0 h at standard speed, or " in said
    assert "up to 48.0 h at bulk speed" in said
    billed = {row["component"]: row for row in tender.json("cost", "--by", "component")["rows"]}
    assert billed["retrieval"]["usd"] == pytest.approx(0.00074, rel=0.02)


def test_a_version_goes_through_azures_archive_and_comes_back_whole(tender, azurite):
    container = other_servers.AzureContainer(azurite, name := f"test-{uuid.uuid4().hex[:12]}")
    tender.variables["AZURE_STORAGE_ACCOUNT"] = other_servers.AZURE_ACCOUNT
    tender.variables["AZURE_STORAGE_KEY"] = other_servers.AZURE_KEY
    settings = tier("ice", f"az://{name}/cold store?endpoint={azurite}", **{"class": "archive"})
    said = through_an_archive(tender, settings, container.tiers, "Archive")
    assert "up to 15.0 h" in said and "unverified: every price" in said


def test_a_cold_class_of_google_is_read_at_once(tender):
    with gcs_fake.GcsFake() as google:
        google.buckets["cold"] = {}
        tender.variables["GOOGLE_OAUTH_ACCESS_TOKEN"] = gcs_fake.TOKEN
        with Proxy(google.endpoint) as proxy:
            settings = tier("ice", f"gs://cold?endpoint={proxy.endpoint}", **{"class": "archive"})
            source = put(tender, "data", {"a": noise(SIZE)})
            apply_settings(tender, settings + move("ice"))
            tender("tidy", "--apply")
            [upload] = proxy.answered(is_pack_upload)
            assert upload.headers["x-goog-storage-class"] == "ARCHIVE"
            assert proxy.downloaded() < SIZE / 100
            assert_reads_back(tender, "data", source)


def test_a_thaw_that_takes_time_is_asked_for_once_and_waited_for(tender, glacier):
    with running(tender) as job:
        job.save(1)
        job.end()
    apply_settings(tender, tier("ice", glacier.url, **{"class": "archive"}) + move("ice"))
    tender("tidy", "--apply")
    jobs.lose_machine(tender)
    assert "tender thaw sft@1" in tender(*jobs.run("--again"), "true", status=NOT_STARTED).stderr

    def still_thawing(exchange):
        status, headers, body = exchange.ask_server()
        ongoing = {"X-Amz-Restore": 'ongoing-request="true"'} if "X-Amz-Restore" in headers else {}
        exchange.reply(status, headers | ongoing, body)

    bodies = []
    glacier.inject(still_thawing, lambda request: request.method == "HEAD", times=6)
    glacier.inject(
        lambda exchange: (bodies.append(exchange.body), faults.forward(exchange)),
        lambda request: request.method == "POST",
    )
    assert "is thawing" in tender("thaw", RUN, "--all", "--speed", "bulk").stdout
    assert "still thawing" in tender("get", RUN, "got", status=1).stderr
    assert "waiting for" in tender("thaw", RUN, "--wait").stderr
    [body] = bodies
    assert b"<Days>7</Days>" in body and b"<Tier>Bulk</Tier>" in body
    assert jobs.holds(jobs.fetch(tender, RUN), jobs.trainer_checkpoint(1))


def test_a_move_that_a_prune_would_overtake_is_declined_with_its_date(tender, glacier):
    prices = '[tier.home]\nprice = "s3-standard"\n[price.s3-standard]\nper_1000_writes = 0\n'
    apply_settings(tender, prices + tier("ia", glacier.url, **{"class": "cool"}) + move("ia"))
    with running(tender, "--keep", "last=3") as job:
        for step in (1, 2):
            job.write(checkpoint(step, 4 * SIZE), f"checkpoint-{step}")
            wait_for_step(tender, step)
        plan = tender.json("tidy", "--apply")["plan"]
        [declined] = plan["declined"]
        assert (plan["actions"], declined["refs"]) == ([], ["sft@1"])
        assert "a rule will prune it" in declined["reason"]
        # Thirty days at 0.0125 are 16.3 at 0.023, and the requests add four more.
        days = datetime.date.fromisoformat(declined["break_even"]) - datetime.date.today()
        assert 18 <= days.days <= 23
        assert f"breaking even on {declined['break_even']}" in tender("tidy").stdout
        job.end()
    tender("tidy", "--apply")
    assert [row["tiers"] for row in stored(tender)] == [["ia"], ["ia"]]


def test_a_move_that_the_next_would_overtake_is_declined(tender, pool, disk, hdd):
    put(tender, "data", {"a": noise(4 * SIZE)})
    places = "tier.home.usd_per_tb_month = 20\n" + hdd + tier("ia", disk, price="s3-standard-ia")
    apply_settings(tender, places + move("ia", 'after = "1d"') + move("hdd", 'after = "3d"'))
    age(pool, 2 * DAY)
    assert [one["to"] for one in tender.json("tidy", "--apply")["plan"]["declined"]] == ["ia"]
    age(pool, 2 * DAY)
    tender("tidy", "--apply")
    assert tiers(tender, "data") == ["hdd"]


def test_a_compaction_that_costs_more_than_it_saves_is_declined(tender, pool, disk):
    files = {"kept": noise(4 * SIZE), "dead": noise(SIZE, 1)}
    put(tender, "data", files)
    settings = tier("ice", disk, price="gcs-archive") + move("ice")
    apply_settings(tender, settings)
    tender("tidy", "--apply")
    put(tender, "data", {"kept": files["kept"]})
    tender("rm", "data@1", "--now")
    plan = tender.json("tidy", "--apply")["plan"]
    assert actions(plan, "declined") == [("compact",)]
    assert stored_bytes(disk) > 5 * SIZE
    apply_settings(tender, '[tidy]\npay_back_within = "36500d"\n' + settings)
    tender("tidy", "--apply")
    assert stored_bytes(disk) == pytest.approx(4 * SIZE, rel=0.01)

    # What is left of the year is owed whether it goes or stays.
    tender("rm", "data@2", "--now")
    age(pool, 65 * DAY)
    held = stored_bytes(disk)
    fees = tender.json("tidy", "--apply")["plan"]["fees_usd"]
    assert fees == pytest.approx(held / 2**30 * 0.0012 * 300 * 24 / 730, rel=0.001)


@pytest.mark.parametrize(
    "fault", [faults.refuse(403, "AccessDenied"), lambda it: it.reply(200, {"ETag": "x"})]
)
def test_a_tier_that_refuses_or_loses_a_pack_costs_nothing(fault, tender, pool, proxy, bucket):
    source = put(tender, "data", {"a": noise(SIZE)})
    put(tender, "gone", {"a": noise(SIZE, 1)})
    tender("rm", "gone@1", "--now")
    cloud = tier("cloud", f"s3://{bucket}?endpoint={proxy.endpoint}", usd_per_tb_month=4)
    apply_settings(tender, cloud + move("cloud"))
    proxy.inject(fault, is_pack_upload)
    assert "a tier failed" in tender("tidy", "--apply", status=1).stderr
    assert tiers(tender, "data") == ["home"]
    assert stored_bytes(pool) == pytest.approx(SIZE, rel=0.01)
    assert_reads_back(tender, "data", source)


def test_a_tidy_that_is_killed_in_a_move_is_finished_by_the_next(tender, pool, proxy, bucket):
    sources = [put(tender, "data", {"a": noise(SIZE, seed)}) for seed in range(3)]
    cloud = tier("cloud", f"s3://{bucket}?endpoint={proxy.endpoint}", usd_per_tb_month=4)
    apply_settings(tender, cloud + move("cloud"))
    arrived = threading.Event()
    proxy.inject(lambda it: (it.ask_server(), arrived.set(), faults.hang(it)), is_pack_upload, 1, 1)
    with tender.start("tidy", "--apply", stdout=subprocess.DEVNULL) as tidying:
        assert arrived.wait(60)
        tidying.send_signal(signal.SIGKILL)
    assert tiers(tender, "data") == ["home", "home", "cloud"]
    tender("tidy", "--apply", "--abandoned-after", "0")
    listed = servers.s3_client(f"http://{proxy.target}").list_objects_v2(Bucket=bucket)["Contents"]
    assert sum(row["Size"] for row in listed) == pytest.approx(3 * SIZE, rel=0.01)
    assert stored_bytes(pool) < SIZE / 100
    for number, source in enumerate(sources, 1):
        assert_reads_back(tender, f"data@{number}", source)


def test_a_tier_that_is_not_mounted_is_not_taken_for_damage(tender, pool, disk, hdd):
    source = put(tender, "data", {"a": noise(SIZE)})
    apply_settings(tender, hdd + move("hdd"))
    tender("tidy", "--apply")
    elsewhere = disk.rename(tender.folder / "elsewhere")
    put(tender, "data", {"a": noise(SIZE, 1)})
    for command in [("get", "data@1", "got"), ("verify", "--deep")]:
        assert "the tier hdd is not there" in tender(*command, status=1).stderr
    assert "the tier hdd is left as it is" in tender("tidy", "--apply").stderr
    assert not disk.exists()
    assert "stored again" in tender("put", source, "rescued", "--base", "data@1").stderr
    assert_reads_back(tender, "rescued", source)
    unmounted = tier("new", disk / "tender", usd_per_tb_month=8) + hdd
    assert "mount it" in tender("settings", "apply", "-", input=unmounted, status=1).stderr

    shutil.copytree(elsewhere, tender.folder / "half", ignore=shutil.ignore_patterns("*.pack"))
    wrong = tier("hdd", tender.folder / "half", usd_per_tb_month=8)
    assert "copy them there first" in tender("settings", "apply", "-", input=wrong, status=1).stderr
    apply_settings(tender, tier("hdd", elsewhere, usd_per_tb_month=8))
    assert "a tier of it" in tender("get", "data@2", elsewhere, "--replace", status=1).stderr
    assert_reads_back(tender, "data@1", source)
    next(elsewhere.rglob("*.pack")).unlink()
    assert [row["ref"] for row in tender.json("verify", status=1)["damaged"]] == ["data@1"]


def test_a_copy_of_a_pool_and_another_pool_leave_its_tier_alone(tender, pool, disk, hdd):
    source = put(tender, "data", {"a": noise(SIZE)})
    shutil.copytree(pool, tender.folder / "earlier")
    apply_settings(tender, hdd + move("hdd"))
    tender("tidy", "--apply")
    shutil.copytree(pool, tender.folder / "copy")
    tender("init", "other")
    for name in ("earlier", "copy", "other"):
        tender("--pool", name, "settings", "apply", "-", input=hdd)
        for _ in range(3):
            tender("--pool", name, "put", source, "more")
        tender("--pool", name, "rm", "data@1", "--now", status=None)
        said = tender("--pool", name, "tidy", "--apply").stderr
        assert ("--rehome" in said) == (name == "copy")
    assert_reads_back(tender, "data", source)

    shutil.copytree(pool.rename(tender.folder / "backup"), pool)
    assert "--rehome" in tender("tidy").stderr
    tender("settings", "apply", "-", "--rehome", input=hdd)
    tender("tidy", "--apply")
    assert stored_bytes(disk) == 0
    assert_reads_back(tender, "data", source)


def test_a_tier_can_take_its_keys_from_a_profile_of_its_own(tender, minio, bucket):
    keys = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    write(tender.home, {".aws/credentials": f"[cold]\n{keys}"})
    tender.variables["AWS_SECRET_ACCESS_KEY"] = "another store's"
    settings = tier("cloud", f"s3://{bucket}?endpoint={minio}", usd_per_tb_month=4)
    assert "credentials" in tender("settings", "apply", "-", input=settings, status=1).stderr
    apply_settings(tender, settings.replace("?", "?profile=cold&"))
