"""What the tests of real buckets share: a MinIO set up like a cloud, and ways to use a pool."""

import base64
import contextlib
import urllib.parse

from support import servers
from support.command import need_program
from support.pools import apply_settings, assert_reads_back, put
from support.trees import noise

# Large enough to be sent as a large upload.
SIZE = 600_000
FILES = {"weights.bin": noise(SIZE), "notes/café 100% + more.txt": b"text"}
# With little memory, a part is 5 MiB.
IN_PARTS = {"small": b"text", "large": noise(1_000_003, 1) * 6}

REGION = "eu-west-1"
AMAZON = f"s3.{REGION}.amazonaws.com"
DOMAINS = ["minio.test", AMAZON, "cwobject.com", "cwlota.com"]
KMS_KEY = "team-key"
SETTINGS = {
    "MINIO_DOMAIN": ",".join(DOMAINS),
    "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{base64.b64encode(bytes(32)).decode()}",
}


@contextlib.contextmanager
def cloud_minio(folder):
    """It has a KMS key, and takes buckets' names from hosts."""
    need_program("minio")
    with servers.minio(folder, **SETTINGS) as endpoint:
        yield endpoint


def keys(s3, bucket, prefix=""):
    rows = s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    return [row["Key"] for row in rows]


def objects(s3, bucket, prefix):
    return {
        key.removeprefix(prefix): s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        for key in keys(s3, bucket, prefix)
    }


def query_of(request):
    return urllib.parse.parse_qs(request.path.partition("?")[2], keep_blank_values=True)


def only_line(done):
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


def use_pool(tender, url):
    tender.variables["TENDER_POOL"] = url
    tender("init")
    source = put(tender, "data", FILES)
    assert_reads_back(tender, "data", source)
    return source


def assert_sound(tender):
    found = tender.json("verify", "--deep")
    assert found["damaged"] == found["repaired"] == found["problems"] == []
    assert found["read_bytes"] >= SIZE


def remove_a_version(tender):
    put(tender, "doomed", {"a": noise(100_000, 2)})
    tender("rm", "doomed@1", "--now")
    assert "warning" not in tender("tidy", "--apply").stderr
    assert_sound(tender)


def export_in_parts(tender, url):
    pool = tender.folder / "exporting"
    tender("init", pool)
    put(tender, "parts", IN_PARTS, "--pool", pool)
    tender("get", "parts", url, "--pool", pool, variables={"TENDER_MEMORY": "128MB"})


def assert_exported(s3, bucket, prefix):
    assert objects(s3, bucket, f"{prefix}/") == IN_PARTS
    assert s3.head_object(Bucket=bucket, Key=f"{prefix}/large")["ETag"].endswith('-2"')


def assert_imports(tender, url, files):
    tender.variables["TENDER_POOL"] = str(tender.folder / "importing")
    tender("init")
    tender("put", url, "imported")
    assert {name: tender("cat", "imported", name, text=False).stdout for name in files} == files


def move_to_tier(tender, url):
    source = use_pool(tender, str(tender.folder / "pool"))
    tiers = f'tier.home.usd_per_tb_month = 900\n[tier.cold]\nurl = "{url}"\nusd_per_tb_month = 1\n'
    rule = '[[rule]]\nname = "*"\nmove = { to = "cold", after = "0" }\n'
    apply_settings(tender, tiers + rule)
    assert "warning" not in tender("tidy", "--apply").stderr
    assert sum(path.stat().st_size for path in tender.folder.glob("pool/**/*.pack")) < SIZE
    assert_reads_back(tender, "data", source)
    assert_sound(tender)
