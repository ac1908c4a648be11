"""Listings as the real tools print them, of one small tree and of a bucket that holds the same."""

import os
import subprocess

import pytest
from support import servers
from support.audits import upload
from support.command import Tender, need, need_program
from support.trees import noise, write

KIB, MIB = 2**10, 2**20
CHECKPOINTS = {
    "runs/café 模型/ckpt_step100.pt": 3_456_789,
    "runs/café 模型/ckpt_step200.pt": 3_456_791,
}
DATASET = "data/web, v2"
FILES = CHECKPOINTS | {
    f"{DATASET}/part-0.parquet": 123_456,
    'notes/it\'s "final".md': 1500,
    "README": 13,
    "empty.txt": 0,
}
EMPTY_FOLDER = "hollow/"


@pytest.fixture
def tree(tmp_path):
    root = write(tmp_path / "lab", {name: noise(size) for name, size in FILES.items()})
    (root / EMPTY_FOLDER).mkdir()
    return root


@pytest.fixture
def tender(tmp_path):
    return Tender(tmp_path)


@pytest.fixture
def save(tender, tree):
    """Runs a tool beside the tree, with none of the user's settings. Returns the saved output."""

    def save(command, **variables):
        program = command.split()[0]
        need_program(program)
        own = {
            "PATH": os.environ["PATH"],
            "HOME": str(tender.home),
            "LC_ALL": "C.UTF-8",
            "MC_UPDATE": "off",
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }
        options = {"cwd": tree.parent, "env": own | variables, "stdin": subprocess.DEVNULL}

        def run(line):
            done = subprocess.run(line, shell=True, capture_output=True, timeout=120, **options)
            assert done.returncode == 0, (line, done.stderr)
            return done.stdout

        # Midnight Commander has the same name as MinIO's client, and only GNU's have these options.
        if maker := {"mc": "MinIO", "du": "GNU", "ls": "GNU"}.get(program):
            need(maker.encode() in run(f"{program} --version || true"), f"{maker}'s {program}")
        return write(tree.parent, {"listing": run(command)}) / "listing"

    return save


@pytest.fixture
def save_bucket(save, tender, tree, minio, bucket):
    """The same, with the tree in `$BUCKET`. MinIO is the remote `store` of rclone and mc."""
    s3 = servers.s3_client(minio)
    upload(s3, bucket, tree)
    s3.put_object(Bucket=bucket, Key=EMPTY_FOLDER)
    host, key, secret = minio.removeprefix("http://"), servers.KEY, servers.SECRET
    s3cmd = (
        f"[default]\naccess_key = {key}\nsecret_key = {secret}\nbucket_location = us-east-1\n"
        f"host_base = {host}\nhost_bucket = {host}\nuse_https = False\n"
    )
    rclone = (
        f"[store]\ntype = s3\nprovider = Minio\nendpoint = {minio}\n"
        f"access_key_id = {key}\nsecret_access_key = {secret}\n"
    )
    write(tender.home, {".s3cfg": s3cmd, ".config/rclone/rclone.conf": rclone})
    variables = servers.S3_VARIABLES | {
        "BUCKET": bucket,
        "ENDPOINT": minio,
        "MC_HOST_store": f"http://{key}:{secret}@{host}",
    }
    return lambda command: save(command, **variables)


def check(report, root, rounding=0, sizes=FILES):
    """`rounding` is the step in which the tool prints the size of a checkpoint."""
    assert report["files"] == len(sizes)
    slack = rounding * len(CHECKPOINTS)
    assert report["total_bytes"] == pytest.approx(sum(sizes.values()), abs=slack)
    assert {row["path"]: row["bytes"] for row in report["checkpoints"]} == {
        root + name: pytest.approx(sizes[name], abs=rounding) for name in CHECKPOINTS
    }
    assert [row["path"] for row in report["items"] if row["kind"] == "dataset"] == [root + DATASET]


def refusal(tender, listing):
    return tender("audit", listing, "--json", status=1).stderr


AWS = "aws --endpoint-url $ENDPOINT s3 ls s3://$BUCKET"
S5CMD = "s5cmd --endpoint-url $ENDPOINT"
BUCKET_URL = "s3://{bucket}/"


@pytest.mark.parametrize(
    ("command", "root", "rounding"),
    [
        (f"{AWS} --recursive", "", 0),
        (f"{AWS} --recursive --summarize", "", 0),
        (f"{AWS} --recursive --summarize --human-readable", "", MIB / 10),
        ("rclone ls store:$BUCKET", "", 0),
        ("rclone lsl store:$BUCKET", "", 0),
        ("rclone lsl --human-readable store:$BUCKET", "", MIB / 1000),
        ("rclone lsf -R --format pst store:$BUCKET", "", 0),
        ("rclone lsf -R --format tsp --files-only store:$BUCKET", "", 0),
        ("rclone lsf -R --format pst --csv store:$BUCKET", "", 0),
        ("rclone lsjson -R --hash store:$BUCKET", "", 0),
        (f'{S5CMD} ls "s3://$BUCKET/*"', "", 0),
        (f'{S5CMD} ls --storage-class "s3://$BUCKET/*"', "", 0),
        (f'{S5CMD} ls --etag "s3://$BUCKET/*"', "", 0),
        (f'{S5CMD} ls -H --etag --storage-class "s3://$BUCKET/*"', "", MIB / 10),
        (f'{S5CMD} --json ls "s3://$BUCKET/*"', BUCKET_URL, 0),
        ("s3cmd ls -r s3://$BUCKET", BUCKET_URL, 0),
        ("s3cmd ls -r -l s3://$BUCKET", BUCKET_URL, 0),
        ("s3cmd ls -r -H s3://$BUCKET", BUCKET_URL, MIB),
        ("mc ls -r store/$BUCKET", "", MIB / 10),
        ("mc ls -r --summarize store/$BUCKET", "", MIB / 10),
        ("mc ls -r --summarize --json store/$BUCKET", "", 0),
    ],
)
def test_a_listing_of_a_bucket(tender, save_bucket, bucket, command, root, rounding):
    check(tender.json("audit", save_bucket(command)), root.format(bucket=bucket), rounding)


@pytest.mark.parametrize(
    ("command", "root", "rounding"),
    [
        ("ls -lR lab", "lab/", 0),
        ("ls -laR lab", "lab/", 0),
        ("ls -lRh lab", "lab/", MIB / 10),
        ("ls -lR --time-style=long-iso lab", "lab/", 0),
        ("ls -lR --full-time lab", "lab/", 0),
        ("find lab -ls", "lab/", 0),
        ("rclone lsl lab", "", 0),
        ("rclone lsf -R --format sp lab", "", 0),
        ("rclone lsjson -R lab", "", 0),
        ("mc ls -r lab", "", MIB / 10),
    ],
)
def test_a_listing_of_a_folder(tender, save, command, root, rounding):
    check(tender.json("audit", save(command)), root, rounding)


@pytest.mark.parametrize(
    "rest",
    [
        "| Export-Csv saved",
        "-File | Export-Csv saved -IncludeTypeInformation",
        "| Select FullName,Length,LastWriteTime | Export-Csv saved",
        "> saved",
    ],
)
def test_what_powershell_saves(tender, save, tree, rest):
    listing = save(f"pwsh -NoProfile -Command 'Get-ChildItem -Recurse lab {rest}' && cat saved")
    check(tender.json("audit", listing, "--date-order", "mdy"), f"{tree}/")


@pytest.mark.parametrize(
    "command",
    [
        AWS,
        "rclone lsf --format pst store:$BUCKET",
        "rclone lsjson store:$BUCKET",
        f"{S5CMD} ls s3://$BUCKET/",
        f"{S5CMD} --json ls s3://$BUCKET/",
        "s3cmd ls s3://$BUCKET",
        "mc ls store/$BUCKET",
        "mc ls --json store/$BUCKET",
    ],
)
def test_prefixes_without_their_objects_are_refused(tender, save_bucket, command):
    assert "recurs" in refusal(tender, save_bucket(command)).lower()


@pytest.mark.parametrize("command", ["ls -l lab", "pwsh -NoProfile -Command 'Get-ChildItem lab'"])
def test_folders_without_their_files_are_refused(tender, save, command):
    assert "recurs" in refusal(tender, save(command)).lower()


@pytest.fixture
def allocated(tree):
    """What each file takes on disk. The empty folder goes, since du prints it just as a file."""
    (tree / EMPTY_FOLDER).rmdir()
    return {name: (tree / name).stat().st_blocks * 512 for name in FILES}


@pytest.mark.usefixtures("allocated")
@pytest.mark.parametrize(
    ("command", "options"),
    [("du -ab lab", []), ("du -abc --time lab", []), ("du -ab lab", ["--size-unit", "B"])],
)
def test_du_in_bytes(tender, save, command, options):
    check(tender.json("audit", save(command), *options), "lab/")


@pytest.mark.parametrize("command", ["du -ah lab", "du -ahc --time lab"])
def test_du_with_units(tender, save, allocated, command):
    check(tender.json("audit", save(command)), "lab/", MIB / 10, allocated)


@pytest.mark.parametrize("command", ["du -a lab", "du -a --time lab"])
def test_du_in_blocks_needs_its_unit(tender, save, allocated, command):
    listing = save(command)
    assert "--size-unit" in refusal(tender, listing)
    check(tender.json("audit", listing, "--size-unit", "KiB"), "lab/", KIB, allocated)


@pytest.mark.usefixtures("allocated")
@pytest.mark.parametrize("gap", ["\\t", " "])
@pytest.mark.parametrize("flags", ["-am", "-m", "-aS", "-S", "-aB512"])
def test_du_in_other_blocks_is_never_read_as_bytes(tender, save, flags, gap):
    assert "--size-unit" in refusal(tender, save(f"du {flags} lab | tr '\\t' '{gap}'"))


@pytest.mark.parametrize("command", ["du -s lab", "du -sc lab/*", "du lab"])
def test_the_sums_of_du_count_once(tender, save, allocated, command):
    listing = save(command)
    assert "--size-unit" in refusal(tender, listing)
    # The sums include the blocks of the folders themselves.
    total = tender.json("audit", listing, "--size-unit", "KiB")["total_bytes"]
    assert total == pytest.approx(sum(allocated.values()), abs=64 * KIB)
