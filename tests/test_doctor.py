"""`tender doctor`, against folders and real servers."""

import signal
import subprocess

import pytest
from support import other_servers, servers
from support.command import Tender, need_program
from support.proxy import refuse


def checks(report):
    return {check["check"]: check["status"] for check in report["checks"]}


def message(report, name):
    return " ".join(check["message"] for check in report["checks"] if check["check"] == name)


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def keys(minio, bucket):
    listing = servers.s3_client(minio).list_objects_v2(Bucket=bucket)
    return [each["Key"] for each in listing.get("Contents", [])]


def test_it_measures_a_machine_and_leaves_nothing(tender):
    before = files(tender.folder)
    report = tender.json("doctor", "--save", "machine.toml")
    assert files(tender.folder) - before == {tender.folder / "machine.toml"}
    assert {checks(report)[name] for name in ("codec", "pool", "put_if_absent", "write")} == {"ok"}
    measures = report["measures"]
    assert (measures.pop("pool_read_bytes_per_second"), measures.pop("pool_latency_seconds")) == (
        None,
        None,
    )
    assert all(value > 0 for value in measures.values())

    background = "--set=checkpoint.background=true"
    planned = tender.json("plan", "machine.toml", "--model=1B", "--every=1h", background)
    stall = planned["checkpoint"]["stall_seconds"]
    assert stall == pytest.approx(14e9 / measures["disk_write_bytes_per_second"], rel=0.01)


def test_it_makes_no_pool(tmp_path):
    tender = Tender(tmp_path)
    assert checks(tender.json("doctor"))["pool"] == "warning"
    assert list(tender.home.iterdir()) == []


def test_a_missing_folder_fails(tender):
    assert "--dir" in message(tender.json("doctor", "--dir=absent", status=1), "disk")


def test_a_bucket_is_left_as_it_was(counted, minio, bucket):
    before = keys(minio, bucket)
    report = counted.json("doctor")
    assert keys(minio, bucket) == before
    assert checks(report)["bucket_rules"] == "ok"
    assert report["measures"]["pool_read_bytes_per_second"] > 0


def test_an_interrupted_probe_is_removed(counted, proxy, minio, bucket):
    before = keys(minio, bucket)
    with counted.start("doctor", stderr=subprocess.PIPE) as doctor:
        servers.wait_until(lambda: any(r.uploaded > 1e6 for r in proxy.requests), "a large probe")
        doctor.send_signal(signal.SIGTERM)
        assert b"interrupted" in doctor.stderr.read()
    assert keys(minio, bucket) == before


def test_rules_that_would_harm_a_pool(tmp_path, minio, bucket):
    s3, tender = servers.s3_client(minio), Tender(tmp_path)
    pool = f"--pool=s3://{bucket}/team?endpoint={minio}"

    def expire(prefix):
        rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": prefix}}
        rules = {"Rules": [rule | {"Expiration": {"Days": 30}}]}
        s3.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration=rules)

    expire("team/")
    assert '"old" deletes by age' in message(tender.json(pool, "doctor", status=1), "bucket_rules")
    expire("logs/")
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    report = tender.json(pool, "doctor")
    assert checks(report)["bucket_rules"] == "warning"
    assert "versioning" in message(report, "bucket_rules")


def test_wrong_keys_and_keys_that_only_read(counted, proxy):
    report = counted.json("doctor", variables={"AWS_SECRET_ACCESS_KEY": "wrong"}, status=1)
    assert checks(report)["pool"] == "failed"
    proxy.inject(refuse(403, "AccessDenied"), lambda request: request.method != "GET")
    assert "can only be read" in message(counted.json("doctor"), "write")


def test_a_store_that_ignores_put_if_absent(tmp_path):
    need_program("garage")
    keys = {
        "AWS_ACCESS_KEY_ID": other_servers.GARAGE_KEY,
        "AWS_SECRET_ACCESS_KEY": other_servers.GARAGE_SECRET,
    }
    with other_servers.garage(tmp_path) as endpoint:
        url = f"s3://{other_servers.GARAGE_BUCKET}/pool?endpoint={endpoint}"
        report = Tender(tmp_path, **keys).json("doctor", "--pool", url, status=1)
    assert checks(report)["put_if_absent"] == "failed"
