"""Auditing live buckets, and the lifecycle rules that are written for them."""

import gzip
import json
import threading
import uuid

import pytest
from support import gcs_fake, other_servers, servers
from support.audits import (
    checkpoints,
    files_in,
    finding,
    inventory,
    kinds,
    size_of,
    trainer_run,
    upload,
)
from support.command import Tender, need_program
from support.proxy import hold, refuse
from support.trees import noise, write

ODD = "café 100%+ #1?&"


@pytest.fixture
def tender(tmp_path):
    return Tender(tmp_path)


@pytest.fixture
def s3(minio):
    return servers.s3_client(minio)


@pytest.fixture
def lab(tmp_path):
    return trainer_run(tmp_path / "lab" / ODD, [1, 2]).parent


def check(report, lab, root):
    assert report["live_bytes"] == size_of(lab)
    assert checkpoints(report, root) == {
        f"{ODD}/checkpoint-{step}": (step, True) for step in (1, 2)
    }


def rules_in(tender):
    return json.loads((tender.folder / "rules.json").read_text())


def test_what_a_bucket_bills_and_does_not_show(tender, s3, proxy, bucket, lab):
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    upload(s3, bucket, lab)
    for size in (1000, 200):
        s3.put_object(Bucket=bucket, Key="gone", Body=noise(size))
    s3.delete_object(Bucket=bucket, Key="gone")
    s3.put_object(Bucket=bucket, Key="marker/", Body=b"")
    begun = s3.create_multipart_upload(Bucket=bucket, Key="big")["UploadId"]
    s3.upload_part(Bucket=bucket, Key="big", UploadId=begun, PartNumber=1, Body=noise(70_000))
    report = tender.json(
        "audit", f"s3://{bucket}?endpoint={proxy.endpoint}", "--lifecycle", "rules.json"
    )
    check(report, lab, f"s3://{bucket}")
    assert finding(report, "noncurrent_versions")["bytes"] == 1200
    assert finding(report, "unfinished_uploads")["bytes"] == 70_000
    assert {request.method for request in proxy.requests} == {"GET"}


def test_folders_are_listed_at_once(tender, s3, proxy, bucket):
    keys = [f"a/{index}" for index in range(1001)] + ["b/0", "c/0", "d/0"]
    for key in keys:
        s3.put_object(Bucket=bucket, Key=key, Body=b"x")
    together = threading.Barrier(3, timeout=60)
    is_late = lambda request: any(f"prefix={name}%2F" in request.path for name in "bcd")  # noqa: E731
    rule = proxy.inject(hold(together.wait), is_late)
    report = tender.json("audit", f"s3://{bucket}?endpoint={proxy.endpoint}")
    assert (report["files"], rule.hits, together.broken) == (len(keys), 3, False)


def test_what_the_keys_may_not_see_is_said(tender, s3, proxy, bucket, lab):
    upload(s3, bucket, lab)

    def is_hidden(request):
        return any(word in request.path for word in ("versions", "uploads", "lifecycle", ".pt"))

    proxy.inject(refuse(403, "AccessDenied"), is_hidden)
    url = f"s3://{bucket}?endpoint={proxy.endpoint}"
    report = tender.json("audit", url)
    assert report["total_bytes"] == size_of(lab)
    assert {whole for _, whole in checkpoints(report).values()} == {None}
    assert sum("left out" in note for note in report["notes"]) == 2
    assert "--existing" in tender("audit", url, "--lifecycle", "rules.json", status=1).stderr
    assert not (tender.folder / "rules.json").exists()


def test_an_inventory_is_read_from_its_bucket(tender, s3, minio, bucket):
    manifest = {
        "fileFormat": "CSV",
        "fileSchema": "Bucket, Key, Size, LastModifiedDate, StorageClass",
    }
    manifest["files"] = [{"key": "reports/data/0.csv.gz"}]
    rows = gzip.compress(inventory([("a.log", 5000, 1, "STANDARD")]).encode())
    files = {"reports/data/0.csv.gz": rows, "reports/today/manifest.json": json.dumps(manifest)}
    upload(s3, bucket, write(tender.folder / "files", files))
    report = tender.json("audit", f"s3://{bucket}/reports/today/manifest.json?endpoint={minio}")
    assert kinds(report) == {"logs": 5000}


def test_rules_are_merged_with_the_buckets_own(tender, bucket):
    """MinIO refuses a rule for unfinished uploads, so this is moto."""
    with other_servers.moto() as endpoint:
        s3 = servers.s3_client(endpoint)
        s3.create_bucket(Bucket=bucket)
        own = {
            "ID": "2024",
            "Status": "Enabled",
            "Filter": {"And": {"Prefix": "logs/", "Tags": [{"Key": "keep", "Value": "1"}]}},
            "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}],
            "Expiration": {"Days": 90},
        }
        s3.put_bucket_lifecycle_configuration(
            Bucket=bucket, LifecycleConfiguration={"Rules": [own]}
        )
        for days in (7, 3):
            url = f"s3://{bucket}/runs?endpoint={endpoint}"
            tender("audit", url, "--lifecycle", "rules.json", "--expire-after", f"{days}d")
            s3.put_bucket_lifecycle_configuration(
                Bucket=bucket, LifecycleConfiguration=rules_in(tender)
            )
            kept, added = s3.get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
            assert kept == own
            assert added | {"ID": ""} == {
                "ID": "",
                "Status": "Enabled",
                "Filter": {"Prefix": "runs/"},
                "NoncurrentVersionExpiration": {"NoncurrentDays": days},
                "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": days},
            }


def test_google(tmp_path, lab):
    tender = Tender(tmp_path, GOOGLE_OAUTH_ACCESS_TOKEN=gcs_fake.TOKEN)
    with gcs_fake.GcsFake() as fake:
        made = lambda body: gcs_fake.Object(body, 1, gcs_fake.etag(body))  # noqa: E731
        fake.buckets["test"] = {
            str(file.relative_to(tmp_path)): made(file.read_bytes()) for file in files_in(lab)
        }
        fake.soft_deleted["lab/old"] = made(noise(3000))
        own = {"action": {"type": "Delete"}, "condition": {"age": 9, "matchesPrefix": ["tmp/"]}}
        fake.lifecycle["rule"].append(own)
        report = tender.json(
            "audit", f"gs://test/lab?endpoint={fake.endpoint}", "--lifecycle", "rules.json"
        )
    check(report, lab, "gs://test/lab")
    assert finding(report, "soft_deleted")["bytes"] == 3000
    kept, abort, expire = rules_in(tender)["rule"]
    assert (kept, abort["action"]["type"]) == (own, "AbortIncompleteMultipartUpload")
    assert expire["condition"] == {
        "isLive": False,
        "daysSinceNoncurrentTime": 7,
        "matchesPrefix": ["lab/"],
    }


def test_azure(tmp_path, azurite, lab):
    name = f"test-{uuid.uuid4().hex[:12]}"
    container = other_servers.AzureContainer(azurite, name)
    for file in files_in(lab):
        container.request("PUT", f"/{file.relative_to(tmp_path)}", file.read_bytes())
    container.request("PUT", f"/{file.relative_to(tmp_path)}", comp="snapshot")
    keys = {
        "AZURE_STORAGE_ACCOUNT": other_servers.AZURE_ACCOUNT,
        "AZURE_STORAGE_KEY": other_servers.AZURE_KEY,
    }
    tender, url = Tender(tmp_path, **keys), f"az://{name}/lab?endpoint={azurite}"
    assert "--existing" in tender("audit", url, "--lifecycle", "rules.json", status=1).stderr
    own = {"name": "mine", "type": "Lifecycle", "definition": {}}
    write(tmp_path, {"old.json": json.dumps({"policy": {"rules": [own]}}).encode("utf-16")})
    report = tender.json("audit", url, "--lifecycle", "rules.json", "--existing", "old.json")
    check(report, lab, f"az://{name}/lab")
    assert finding(report, "noncurrent_versions")["bytes"] == size_of(file)
    kept, added = rules_in(tender)["rules"]
    assert (kept, list(added["definition"]["actions"])) == (own, ["version"])
    assert added["definition"]["filters"]["prefixMatch"] == [f"{name}/lab/"]


def test_a_server_that_has_no_versions(tmp_path, lab):
    need_program("garage")
    key, secret = other_servers.GARAGE_KEY, other_servers.GARAGE_SECRET
    tender = Tender(tmp_path, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
    root = f"s3://{other_servers.GARAGE_BUCKET}/lab"
    with other_servers.garage(tmp_path) as endpoint:
        tender("put", lab, "lab")
        tender("get", "lab", f"{root}?endpoint={endpoint}")
        check(tender.json("audit", f"{root}?endpoint={endpoint}"), lab, root)
