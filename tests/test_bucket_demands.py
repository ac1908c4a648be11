"""What a bucket may demand of a client: encryption, checksums, a payer, or no keys at all."""

import json
import time
import urllib.parse
import uuid

import pytest
from support import gcs_fake, other_servers, servers, signatures
from support import proxy as faults
from support.clouds import (
    FILES,
    KMS_KEY,
    REGION,
    SIZE,
    assert_exported,
    assert_imports,
    assert_sound,
    cloud_minio,
    export_in_parts,
    keys,
    move_to_tier,
    only_line,
    query_of,
    remove_a_version,
    use_pool,
)
from support.pools import assert_reads_back, put, refs
from support.proxy import Proxy
from support.servers import new_bucket
from support.token_service import TokenService
from support.trees import noise, write

SSE, SSE_KEY = "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with cloud_minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def s3(minio):
    return servers.s3_client(minio)


@pytest.fixture
def tender(gateway, tmp_path):
    """It has MinIO's keys, no pool, and no trust in the private CA."""
    return gateway.tender(tmp_path)


# Encryption

ENCRYPTIONS = {
    "sse=AES256": ("AES256", None),
    "sse=aws:kms": ("aws:kms", None),
    f"sse_kms_key_id={KMS_KEY}": ("aws:kms", f"arn:aws:kms:{KMS_KEY}"),
}


def assert_encrypted(s3, bucket, kind, key=None):
    heads = [s3.head_object(Bucket=bucket, Key=name) for name in keys(s3, bucket)]
    assert {head.get("ServerSideEncryption") for head in heads} == {kind}
    assert not key or {head["SSEKMSKeyId"] for head in heads} == {key}


def keys_that_must_encrypt(minio):
    """MinIO holds keys to their own policy, and only anonymous callers to the bucket's."""
    everything = {"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}
    in_the_clear = everything | {"Effect": "Deny", "Action": ["s3:PutObject"]}
    in_the_clear["Condition"] = {"Null": {f"s3:{SSE}": ["true"]}}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everything, in_the_clear]})
    issued = servers.temporary_keys(servers.client("sts", minio), Policy=policy)
    return {
        "AWS_ACCESS_KEY_ID": issued["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": issued["SecretAccessKey"],
        "AWS_SESSION_TOKEN": issued["SessionToken"],
    }


@pytest.mark.parametrize("option", ENCRYPTIONS)
def test_a_pool_is_encrypted_under_a_policy_that_demands_it(tender, minio, s3, bucket, option):
    tender.variables |= keys_that_must_encrypt(minio)
    url = f"s3://{bucket}/pool?endpoint={minio}"
    tender("init", url, status=1)
    use_pool(tender, f"{url}&{option}")
    remove_a_version(tender)
    assert_encrypted(s3, bucket, *ENCRYPTIONS[option])


@pytest.mark.parametrize("option", ["sse=AES256", f"sse_kms_key_id={KMS_KEY}"])
def test_a_tier_and_an_export_in_parts_are_encrypted(tender, minio, s3, bucket, option):
    export_in_parts(tender, f"s3://{bucket}/plain?endpoint={minio}&{option}")
    assert_exported(s3, bucket, "plain")
    tender.variables |= keys_that_must_encrypt(minio)
    move_to_tier(tender, f"s3://{bucket}/cold?endpoint={minio}&{option}")
    assert_encrypted(s3, bucket, *ENCRYPTIONS[option])


def test_a_bucket_that_encrypts_by_itself_needs_no_option(tender, minio, s3, bucket):
    """With a KMS key, an ETag looks like an MD5 and is none."""
    default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KMS_KEY}
    rules = {"Rules": [{"ApplyServerSideEncryptionByDefault": default}]}
    s3.put_bucket_encryption(Bucket=bucket, ServerSideEncryptionConfiguration=rules)
    move_to_tier(tender, f"s3://{bucket}/cold?endpoint={minio}")
    tender("get", "data", f"s3://{bucket}/plain?endpoint={minio}")
    assert_imports(tender, f"s3://{bucket}/plain?endpoint={minio}", FILES)
    assert_encrypted(s3, bucket, "aws:kms")


def test_a_key_that_the_store_lacks_is_one_line_and_nothing_is_written(tender, minio, s3, bucket):
    url = f"s3://{bucket}?endpoint={minio}&sse_kms_key_id=absent"
    assert "key" in only_line(tender("init", url, status=1)).replace(url, "").lower()
    assert keys(s3, bucket) == []


def test_encryption_is_asked_for_where_an_object_begins_and_nowhere_else(tender, proxy, bucket):
    """S3 refuses the headers on any other request. MinIO has no DSSE, so it is not shown them."""
    key, asked = f"arn:aws:kms:{REGION}:111122223333:key/{uuid.UUID(int=1)}", set()

    def record_and_strip(exchange):
        query = query_of(exchange)
        begins = (exchange.command, "uploadId" in query) == ("PUT", False) or (
            exchange.command == "POST" and "uploads" in query
        )
        asked.add((begins, *(signatures.signed_header(exchange, name) for name in (SSE, SSE_KEY))))
        signatures.sign_again(exchange, {SSE: None, SSE_KEY: None})
        faults.forward(exchange)

    proxy.inject(record_and_strip)
    query = f"endpoint={proxy.endpoint}&sse=aws:kms:dsse&sse_kms_key_id={key}"
    use_pool(tender, f"s3://{bucket}/pool?{query}")
    export_in_parts(tender, f"s3://{bucket}/plain?{query}")
    assert asked == {(True, "aws:kms:dsse", key), (False, None, None)}


# Object Lock

CHECKSUMS = ["crc32", "crc32c", "crc64nvme", "sha1", "sha256"]


def lacks_a_checksum(request):
    sums = ["content-md5", *(f"x-amz-checksum-{name}" for name in CHECKSUMS)]
    is_write = request.method == "PUT" or "delete" in query_of(request)
    return is_write and not any(name in request.headers for name in sums)


@pytest.fixture
def locked(s3, proxy):
    """A bucket with a default retention. The proxy demands checksums, which MinIO does not."""
    bucket = new_bucket(s3, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    s3.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    proxy.inject(faults.refuse(400, "InvalidRequest"), lacks_a_checksum)
    yield bucket
    assert list(filter(lacks_a_checksum, proxy.requests)) == []


def test_a_locked_bucket_holds_a_pool_and_frees_nothing(tender, s3, proxy, locked):
    source = use_pool(tender, f"s3://{locked}/pool?endpoint={proxy.endpoint}")
    needed = keys(s3, locked, "pool/objects/")
    put(tender, "doomed", {"a": noise(SIZE, 2)})
    tender("rm", "doomed@1", "--now")
    result = tender.json("tidy", "--apply")
    assert result["done"]["freed_bytes"] == 0
    assert result["plan"]["kept_by_bucket_bytes"] >= SIZE
    assert keys(s3, locked, "pool/objects/") == needed
    assert {s3.head_object(Bucket=locked, Key=key)["ObjectLockMode"] for key in needed} == {
        "COMPLIANCE"
    }
    assert_sound(tender)
    assert_reads_back(tender, "data", source)


@pytest.mark.parametrize("knows_crc64", [True, False])
def test_a_locked_bucket_takes_a_tier_and_an_export_in_parts(
    tender, s3, proxy, locked, knows_crc64
):
    if not knows_crc64:
        refusal = faults.refuse(400, "InvalidRequest")
        proxy.inject(refusal, lambda request: "crc64nvme" in str(request.headers).lower())
    move_to_tier(tender, f"s3://{locked}/cold?endpoint={proxy.endpoint}")
    export_in_parts(tender, f"s3://{locked}/plain?endpoint={proxy.endpoint}")
    assert_exported(s3, locked, "plain")


# Requester pays


def does_not_pay(request):
    return signatures.signed_header(request, "x-amz-request-payer") != "requester"


def test_every_request_to_a_requester_pays_bucket_says_that_it_pays(tender, proxy, s3, bucket):
    proxy.inject(faults.refuse(403, "AccessDenied"), does_not_pay)
    tender("init", f"s3://{bucket}/pool?endpoint={proxy.endpoint}", status=1)
    proxy.requests.clear()
    url = f"s3://{bucket}/{{}}?endpoint={proxy.endpoint}&requester_pays=true".format
    use_pool(tender, url("pool"))
    remove_a_version(tender)
    tender("get", "data", url("plain"))
    export_in_parts(tender, url("parts"))
    move_to_tier(tender, url("cold"))
    assert_imports(tender, url("plain"), FILES)
    tender("audit", url("plain"))
    assert list(filter(does_not_pay, proxy.requests)) == []
    asked = {name for request in proxy.requests for name in query_of(request)}
    assert asked >= {"list-type", "lifecycle", "versioning", "uploads", "partNumber"}


# Public buckets


@pytest.fixture
def public_s3(minio, s3, bucket):
    statement = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    statement["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    s3.put_bucket_policy(Bucket=bucket, Policy=policy)
    return f"s3://{bucket}", minio, servers.S3_VARIABLES


@pytest.fixture
def public_gs():
    with gcs_fake.GcsFake() as fake:
        fake.buckets["test"], fake.is_public = {}, True
        yield "gs://test", fake.endpoint, {"GOOGLE_OAUTH_ACCESS_TOKEN": gcs_fake.TOKEN}


@pytest.fixture
def public_az(azurite):
    name = f"test-{uuid.uuid4().hex[:12]}"
    other_servers.AzureContainer(azurite, name, public=True)
    return f"az://{name}", azurite, {"AZURE_STORAGE_KEY": other_servers.AZURE_KEY}


@pytest.fixture
def identities():
    """Variables that name each cloud's machine identity, at a server that must not be asked."""
    with TokenService() as service:
        service.route = lambda *_: None
        host = service.endpoint.removeprefix("http://")
        yield {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": service.endpoint,
            "AWS_EC2_METADATA_DISABLED": "false",
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_IP": host,
            "IDENTITY_ENDPOINT": service.endpoint,
            "IDENTITY_HEADER": "unused",
        }


@pytest.mark.parametrize("cloud", ["s3", "gs", "az"])
def test_a_public_bucket_is_read_with_no_keys(tender, gateway, identities, cloud, request):
    root, endpoint, owners_keys = request.getfixturevalue(f"public_{cloud}")
    account = {"AZURE_STORAGE_ACCOUNT": other_servers.AZURE_ACCOUNT}
    tender.variables |= owners_keys | account
    source = use_pool(tender, f"{root}/pool?endpoint={endpoint}")
    tender("get", "data", f"{root}/plain?endpoint={endpoint}")

    reader = gateway.tender(tender.folder / "reader", **identities, **account)
    del reader.variables["AWS_ACCESS_KEY_ID"], reader.variables["AWS_SECRET_ACCESS_KEY"]
    with Proxy(endpoint) as front:
        place = front.endpoint + urllib.parse.urlsplit(endpoint).path
        url = f"{root}/{{}}?endpoint={place}&anonymous=true".format
        reader.variables["TENDER_POOL"] = url("pool")
        assert refs(reader, "data") == ["data@1"]
        assert_reads_back(reader, "data", source)
        only_line(reader("put", source, "mine", status=1))
        assert_imports(reader, url("plain"), FILES)
        # Keys that are there go unused too.
        reader("ls", "--pool", url("pool"), variables=owners_keys)
    assert [one for one in front.requests if "Authorization" in one.headers] == []


def test_a_private_bucket_refuses_an_anonymous_reader_in_one_line(tender, minio, bucket):
    url = f"s3://{bucket}?endpoint={minio}&anonymous=true"
    line = only_line(tender("ls", "--pool", url, status=1))
    assert "AccessDenied" in line


# A store with no conditional writes


@pytest.fixture
def unconditional(proxy, bucket):
    """Its URL. It answers as Backblaze B2 is reported to."""
    proxy.inject(
        faults.refuse(501, "NotImplemented"),
        lambda request: request.method in ("PUT", "POST") and "If-None-Match" in request.headers,
    )
    return f"s3://{bucket}/here?endpoint={proxy.endpoint}"


def test_init_refuses_a_store_without_conditional_writes_and_suggests_a_tier(
    tender, unconditional, s3, bucket
):
    line = only_line(tender("init", unconditional, status=1))
    assert "put-if-absent" in line
    assert "tier" in line
    assert keys(s3, bucket) == []


def test_a_store_without_conditional_writes_is_a_tier(tender, unconditional, s3, bucket):
    move_to_tier(tender, unconditional)
    assert any(key.endswith(".pack") for key in keys(s3, bucket))
    tender("rm", "data@1", "--now")
    tender("tidy", "--apply")
    assert not any(key.endswith(".pack") for key in keys(s3, bucket))


def test_quick_writers_together_rewrite_the_summary_at_most_once_a_second(counted, proxy):
    """R2 and Google throttle more than that."""
    counted("put", write(counted.folder / "source", {"file": "text"}), "data")
    proxy.reset()
    start, tags = time.monotonic(), [f"tag-{number}" for number in range(12)]
    writers = [counted.start("tag", "data", tag) for tag in tags]
    assert [writer.wait() for writer in writers] == [0] * len(tags)
    writes = proxy.answered(lambda request: request.method == "PUT" and "summary" in request.path)
    assert len(writes) <= 1 + time.monotonic() - start
    assert sorted(counted.json("ls", "data")[0]["tags"]) == sorted(tags)
