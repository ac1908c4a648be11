"""What a bucket does by itself, and what a job's keys may not do."""

import json
import threading
import time
import uuid

import boto3
import pytest
from support import cluster as saves
from support import jobs, other_servers, servers
from support.command import Tender
from support.pools import apply_settings, assert_reads_back, checkpoint, put, refs
from support.trees import noise

EXPIRE = {"Expiration": {"Days": 30}}
SIZE = 1_000_000


@pytest.fixture
def s3(minio):
    return servers.s3_client(minio)


@pytest.fixture
def tender(tmp_path, minio, bucket):
    """Its pool is not made yet."""
    return Tender(tmp_path, TENDER_POOL=f"s3://{bucket}/pool?endpoint={minio}")


def add_rule(s3, bucket, prefix, action):
    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": prefix}, **action}
    s3.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [rule]})


def job_keys(minio, bucket):
    """Real keys with the policy that the manual gives a job."""
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject", "s3:ListBucket"]}
    allowed["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    keys = {"aws_access_key_id": servers.KEY, "aws_secret_access_key": servers.SECRET}
    sts = boto3.client("sts", endpoint_url=minio, region_name="us-east-1", **keys)
    role = {"RoleArn": "arn:minio:iam:::role/test", "RoleSessionName": "test"}
    issued = sts.assume_role(Policy=policy, **role)["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": issued["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": issued["SecretAccessKey"],
        "AWS_SESSION_TOKEN": issued["SessionToken"],
    }


def held(s3, bucket):
    return sum(row["Size"] for row in s3.list_objects_v2(Bucket=bucket)["Contents"])


@pytest.mark.parametrize("may_read_rules", [True, False])
def test_init_refuses_a_prefix_that_would_expire(tender, s3, minio, bucket, may_read_rules):
    keys = {} if may_read_rules else job_keys(minio, bucket)
    add_rule(s3, bucket, "pool/", EXPIRE)
    assert 'lifecycle rule "old"' in tender("init", status=1, variables=keys).stderr
    assert "no pool" in tender("ls", status=1).stderr
    add_rule(s3, bucket, "logs/", EXPIRE)
    tender("init", variables=keys)


def test_a_tier_that_would_expire_is_refused(tmp_path, s3, minio, bucket):
    tender = Tender(tmp_path)
    add_rule(s3, bucket, "", EXPIRE)
    text = f'[tier.cold]\nurl = "s3://{bucket}?endpoint={minio}"\nusd_per_tb_month = 4\n'
    assert "lifecycle rule" in tender("settings", "apply", "-", input=text, status=1).stderr


@pytest.mark.parametrize("may_read_rules", [True, False])
def test_run_and_tidy_notice_a_rule_that_is_added_later(tender, s3, minio, bucket, may_read_rules):
    tender("init")
    add_rule(s3, bucket, "", EXPIRE)
    keys = {} if may_read_rules else job_keys(minio, bucket)
    for command in ([*jobs.run(), "true"], ["tidy"]):
        assert tender(*command, variables=keys).stderr.count('lifecycle rule "old"') == 1


@pytest.mark.parametrize("days", [None, 7])
def test_what_versioning_still_holds_is_not_counted_as_saved(tender, s3, bucket, days):
    tender("init")
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    if days:
        add_rule(s3, bucket, "", {"NoncurrentVersionExpiration": {"NoncurrentDays": days}})
    put(tender, "data", {"a": noise(SIZE)})
    tender("rm", "data@1", "--now")
    assert "would free 0 B" in tender("tidy").stdout
    result = tender.json("tidy", "--apply")
    assert (result["plan"]["freed_bytes"], result["done"]["freed_bytes"]) == (0, 0)
    assert result["plan"]["kept_by_bucket_bytes"] == pytest.approx(SIZE, rel=0.01)
    assert (result["plan"]["saving_usd_per_month"] > 0) == bool(days)
    rows = tender.json("cost", "--by", "tier")["rows"]
    assert sum(row["held_bytes"] for row in rows) > SIZE


def test_a_run_whose_keys_cannot_delete_ends_well_and_a_tidy_frees_the_rest(
    tender, s3, minio, bucket
):
    tender("init")
    apply_settings(tender, 'trash.keep_pruned = "0"')
    admin = dict(tender.variables)
    tender.variables |= job_keys(minio, bucket)
    with jobs.running(tender, "--keep", "last=1") as job:
        for step in range(1, 5):
            job.write(checkpoint(step, SIZE), f"checkpoint-{step}")
            jobs.wait_for_step(tender, step)
            job.wait_until_said("may not delete" if step > 1 else "stored")
        said = job.end()
    assert (said.count("may not delete"), "warning" in said) == (1, False)
    assert refs(tender, jobs.RUN) == [f"{jobs.RUN}@4"]
    assert held(s3, bucket) > 5 * SIZE
    tender.variables = admin
    tender("tidy", "--apply")
    assert held(s3, bucket) < 2 * SIZE


def test_nodes_whose_keys_cannot_delete_store_each_save_once(tender, minio, bucket, monkeypatch):
    tender("init")
    for name, value in job_keys(minio, bucket).items():
        monkeypatch.setitem(servers.S3_VARIABLES, name, value)
    with saves.Cluster(tender) as cluster:
        for machines, step in [("ab", 10), ("cd", 20)]:
            nodes = cluster.launch(machines, "--again")
            cluster.commit(nodes, saves.dcp(step))
            assert "warning" not in saves.end(nodes)[1]
        cluster.check(saves.dcp(10), saves.dcp(20))


def test_a_store_that_checks_and_then_writes_holds_no_pool(tmp_path, proxy, bucket):
    taken, lock = set(), threading.Lock()

    def check_then_write(exchange):
        with lock:
            is_taken = exchange.path in taken
        if is_taken:
            return exchange.refuse(412, "PreconditionFailed")
        time.sleep(0.05)
        with lock:
            taken.add(exchange.path)
            exchange.ask_server()
        return exchange.reply(200, {"ETag": '"0"'})

    proxy.inject(check_then_write, lambda request: "If-None-Match" in request.headers)
    tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={proxy.endpoint}")
    assert "writers who raced" in tender("init", status=1).stderr


@pytest.fixture
def archiving(tmp_path):
    """Tender on moto, and a way to archive objects as a lifecycle rule would."""
    jobs.need_modules("moto", "flask")
    with other_servers.moto() as endpoint:
        s3, bucket = servers.s3_client(endpoint), f"test-{uuid.uuid4().hex[:12]}"
        s3.create_bucket(Bucket=bucket)

        def archive(ending):
            rows = s3.list_objects_v2(Bucket=bucket, Prefix="objects/")["Contents"]
            for key in (row["Key"] for row in rows if row["StorageClass"] == "STANDARD"):
                if key.endswith(ending):
                    source = {"Bucket": bucket, "Key": key}
                    s3.copy_object(CopySource=source, StorageClass="GLACIER", **source)

        tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={endpoint}")
        tender("init")
        yield tender, archive


def test_what_the_bucket_has_archived_is_thawed_and_is_never_shared(archiving):
    tender, archive = archiving
    for ending in (".pack", ""):
        name = f"data{ending}"
        source = put(tender, name, {"a": noise(SIZE, ending)})
        archive(ending)
        assert f"tender thaw {name}@1" in tender("get", name, "got", "--replace", status=1).stderr
        tender("thaw", name, "--wait")
        assert_reads_back(tender, name, source)

        source = put(tender, name, {"a": noise(SIZE, ending + "2")})
        archive(ending)
        tender("put", source, name)
        assert_reads_back(tender, name, source)
