"""Reaching a bucket: TLS, proxies, host names and S3 Express sessions.

Names lead to servers on loopback through the gateway, and are never looked up.
"""

import urllib.parse
import uuid

import pytest
from support import other_servers, servers
from support import proxy as faults
from support.certificates import Authority
from support.clouds import (
    AMAZON,
    DOMAINS,
    REGION,
    SETTINGS,
    SIZE,
    assert_exported,
    assert_imports,
    cloud_minio,
    export_in_parts,
    keys,
    move_to_tier,
    only_line,
    remove_a_version,
    use_pool,
)
from support.command import need_program
from support.express_fake import SESSION_TOKEN, ExpressFake
from support.gateway import Gateway, address
from support.pools import put, refs
from support.proxy import Proxy
from support.servers import new_bucket
from support.trees import noise, write


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with cloud_minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def secure_minio(tmp_path_factory, authority):
    """The same as `minio`, with HTTPS."""
    need_program("minio")
    folder = tmp_path_factory.mktemp("secure-minio")
    names = [*DOMAINS, *(f"*.{domain}" for domain in DOMAINS)]
    authority.issue(folder / "certs", "127.0.0.1", "localhost", *names)
    with servers.minio(folder, bundle=authority.bundle, **SETTINGS) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def s3(minio):
    return servers.s3_client(minio)


@pytest.fixture(scope="module")
def secure_s3(secure_minio, authority):
    return servers.s3_client(secure_minio, authority.bundle)


@pytest.fixture
def secure_bucket(secure_s3):
    return new_bucket(secure_s3)


@pytest.fixture
def tender(gateway, tmp_path):
    """It has MinIO's keys, no pool, and no trust in the private CA."""
    return gateway.tender(tmp_path)


@pytest.fixture
def trusting(tender, authority):
    tender.variables["AWS_CA_BUNDLE"] = authority.bundle
    return tender


@pytest.fixture(scope="module")
def proxy_is_obeyed(tmp_path_factory, authority, secure_minio, secure_s3):
    """A provider's real name is used only once a made-up one has gone through the gateway."""
    with Gateway() as gateway:
        gateway.route("https://minio.test", secure_minio)
        tender = gateway.tender(tmp_path_factory.mktemp("obeys"), AWS_CA_BUNDLE=authority.bundle)
        use_pool(tender, f"s3://{new_bucket(secure_s3)}?endpoint=https://minio.test")


def write_profile(tender, text):
    write(tender.home / ".aws", {"config": f"[default]\n{text}"})


# A private CA


@pytest.mark.parametrize("place", ["AWS_CA_BUNDLE", "SSL_CERT_FILE", "ca_bundle"])
def test_a_private_ca_is_trusted_once_it_is_named(
    tender, authority, secure_minio, secure_bucket, place, tmp_path
):
    with open(Authority(tmp_path / "other").bundle) as other, open(authority.bundle) as own:
        write(tmp_path, {"both.pem": f"# Another\n{other.read()}\n# Ours\n{own.read()}"})
    if place == "ca_bundle":
        write_profile(tender, f"ca_bundle = {tmp_path / 'both.pem'}\n")
    else:
        tender.variables[place] = str(tmp_path / "both.pem")
    use_pool(tender, f"s3://{secure_bucket}/pool?endpoint={secure_minio}")


def test_the_variables_bundle_comes_before_the_profiles(trusting, secure_minio, secure_bucket):
    write_profile(trusting, f"ca_bundle = {trusting.folder / 'absent.pem'}\n")
    trusting("init", f"s3://{secure_bucket}?endpoint={secure_minio}")


@pytest.mark.parametrize("trusts_another", [False, True])
def test_an_unknown_ca_is_one_line_that_says_what_to_set(
    tender, secure_minio, secure_s3, secure_bucket, trusts_another, tmp_path
):
    if trusts_another:
        tender.variables["AWS_CA_BUNDLE"] = Authority(tmp_path / "other").bundle
    line = only_line(tender("init", f"s3://{secure_bucket}?endpoint={secure_minio}", status=1))
    assert "certificate" in line
    assert "AWS_CA_BUNDLE" in line
    assert keys(secure_s3, secure_bucket) == []


@pytest.mark.parametrize(
    "content, cause", [(None, "No such file"), ("", "PEM"), (b"\x30\x82\xff binary", "PEM")]
)
def test_a_bundle_that_cannot_be_used_is_named(tender, secure_minio, secure_bucket, content, cause):
    if content is not None:
        write(tender.folder, {"ca.crt": content})
    tender.variables["AWS_CA_BUNDLE"] = path = str(tender.folder / "ca.crt")
    line = only_line(tender("init", f"s3://{secure_bucket}?endpoint={secure_minio}", status=1))
    assert [part for part in (path, cause, "AWS_CA_BUNDLE") if part not in line] == []


def test_a_certificate_for_another_name_is_refused(trusting, gateway, secure_minio, secure_bucket):
    gateway.route("https://other.test", secure_minio)
    url = f"s3://{secure_bucket}?endpoint=https://other.test"
    assert "certificate" in only_line(trusting("init", url, status=1))


# Proxies


@pytest.fixture(params=["http", "https"])
def server(request):
    """A scheme, the endpoint of a MinIO that speaks it, and a bucket there."""
    names = ["minio", "bucket"] if request.param == "http" else ["secure_minio", "secure_bucket"]
    return request.param, *map(request.getfixturevalue, names)


@pytest.mark.parametrize("login", [None, "user:p@ss"])
def test_small_requests_and_large_uploads_go_through_the_proxy(trusting, gateway, server, login):
    scheme, endpoint, bucket = server
    gateway.route(f"{scheme}://minio.test:9000", endpoint)
    if login:
        gateway.login = login
        url = gateway.endpoint.replace("//", f"//{urllib.parse.quote(login, safe=':')}@")
        trusting.variables[f"{scheme.upper()}_PROXY"] = url
    use_pool(trusting, f"s3://{bucket}?endpoint={scheme}://minio.test:9000")
    assert gateway.sent["minio.test:9000"] > SIZE


@pytest.mark.parametrize("is_exempt", [False, True])
def test_no_proxy_exempts_a_host(trusting, gateway, server, is_exempt):
    _, endpoint, bucket = server
    gateway.route(endpoint, endpoint)
    trusting.variables["NO_PROXY"] = "other.test, 127.0.0.1" if is_exempt else "other.test"
    use_pool(trusting, f"s3://{bucket}?endpoint={endpoint}")
    assert not gateway.sent if is_exempt else gateway.sent[address(endpoint)] > SIZE


# Host names. The gateway has a route to only the name that is expected.


@pytest.mark.parametrize(
    "in_url, in_profile, is_virtual",
    [
        (None, None, False),
        ("virtual", None, True),
        (None, "virtual", True),
        (None, "auto", False),
        ("path", "virtual", False),
        ("virtual", "path", True),
    ],
)
def test_the_style_is_the_urls_and_else_the_profiles(
    trusting, gateway, secure_minio, secure_s3, secure_bucket, in_url, in_profile, is_virtual
):
    if in_profile:
        write_profile(trusting, f"s3 =\n  addressing_style = {in_profile}\n")
    host = f"{secure_bucket}.minio.test" if is_virtual else "minio.test"
    gateway.route(f"https://{host}:9000", secure_minio)
    style = f"&addressing_style={in_url}" if in_url else ""
    use_pool(trusting, f"s3://{secure_bucket}/pool?endpoint=https://minio.test:9000{style}")
    assert {key.split("/")[0] for key in keys(secure_s3, secure_bucket)} == {"pool"}


def test_every_kind_of_request_can_be_virtual_hosted(
    trusting, gateway, secure_minio, secure_s3, secure_bucket
):
    gateway.route(f"https://{secure_bucket}.minio.test", secure_minio)
    url = f"s3://{secure_bucket}/{{}}?endpoint=https://minio.test&addressing_style=virtual".format
    use_pool(trusting, url("pool"))
    remove_a_version(trusting)
    export_in_parts(trusting, url("plain"))
    assert_exported(secure_s3, secure_bucket, "plain")
    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 9}}
    rules = {"Rules": [rule]}
    secure_s3.put_bucket_lifecycle_configuration(Bucket=secure_bucket, LifecycleConfiguration=rules)
    assert 'lifecycle rule "old"' in trusting("tidy").stderr


@pytest.mark.usefixtures("proxy_is_obeyed")
@pytest.mark.parametrize(
    "stem, query, host",
    [
        ("test-", f"region={REGION}", f"{{}}.{AMAZON}"),
        ("test-", f"region={REGION}&endpoint=https://{AMAZON}", f"{{}}.{AMAZON}"),
        ("test-", f"region={REGION}&addressing_style=path", AMAZON),
        ("with.dots-", f"region={REGION}", AMAZON),
        ("test-", "endpoint=https://cwobject.com", "{}.cwobject.com"),
    ],
    ids=["amazon", "amazon-as-endpoint", "amazon-by-path", "amazon-with-dots", "cwobject"],
)
def test_a_provider_gets_the_style_that_it_wants(
    trusting, gateway, secure_minio, secure_s3, stem, query, host
):
    bucket = new_bucket(secure_s3, stem)
    gateway.route(f"https://{host.format(bucket)}", secure_minio)
    use_pool(trusting, f"s3://{bucket}/pool?{query}")


@pytest.mark.usefixtures("proxy_is_obeyed")
def test_coreweaves_cache_is_virtual_hosted_without_tls(tender, gateway, minio, bucket):
    gateway.route(f"http://{bucket}.cwlota.com", minio)
    use_pool(tender, f"s3://{bucket}/pool?endpoint=http://cwlota.com")


@pytest.mark.usefixtures("proxy_is_obeyed")
def test_a_bucket_whose_name_is_no_host_name_is_asked_for_by_path(
    trusting, gateway, authority, minio
):
    with authority.secure(Proxy(minio), AMAZON) as front:
        front.inject(faults.refuse(404, "NoSuchBucket"))
        gateway.route(f"https://{AMAZON}", front.endpoint)
        trusting("ls", "--pool", f"s3://Old_Bucket/pool?region={REGION}", status=1)
    assert {request.path[:11] for request in front.requests} == {"/Old_Bucket"}


@pytest.mark.usefixtures("proxy_is_obeyed")
@pytest.mark.parametrize("stem", ["test-", "with.dots-"])
def test_amazon_is_asked_where_a_bucket_is(
    trusting, gateway, authority, minio, secure_minio, secure_s3, stem
):
    bucket = new_bucket(secure_s3, stem)
    with authority.secure(Proxy(minio), "s3.amazonaws.com", "*.s3.amazonaws.com") as front:
        front.inject(lambda exchange: exchange.reply(301, {"x-amz-bucket-region": REGION}))
        for host in ("s3.amazonaws.com", f"{bucket}.s3.amazonaws.com"):
            gateway.route(f"https://{host}", front.endpoint)
        gateway.route(f"https://{'' if '.' in bucket else f'{bucket}.'}{AMAZON}", secure_minio)
        use_pool(trusting, f"s3://{bucket}/pool")


def test_an_ip_address_is_path_style_whatever_the_profile_says(tender, minio, bucket):
    write_profile(tender, "s3 =\n  addressing_style = virtual\n")
    tender("init", f"s3://{bucket}?endpoint={minio}")


@pytest.mark.parametrize(
    "option, hint",
    [
        ("addressing_style=host", "virtual"),
        ("sse=aes", "AES256"),
        ("sse=AES256&sse_kms_key_id=key", "aws:kms"),
        ("requester_pays=perhaps", "true"),
        ("anonymous=perhaps", "true"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(tender, proxy, bucket, option, hint):
    url = f"s3://{bucket}?endpoint={proxy.endpoint}&{option}"
    done = tender("init", url, status=None)
    assert done.returncode in (1, 2)
    assert hint in done.stderr.replace(url, "")
    assert proxy.requests == []


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_azure_connection_string_can_give_the_hosts_suffix_and_protocol(
    tender, gateway, authority, azurite, proxy_is_obeyed, scheme
):
    account, name = other_servers.AZURE_ACCOUNT, f"test-{uuid.uuid4().hex[:12]}"
    container, host = other_servers.AzureContainer(azurite, name), f"{account}.blob.core.azure.test"
    tender.variables["SSL_CERT_FILE"] = authority.bundle
    tender.variables["AZURE_STORAGE_CONNECTION_STRING"] = (
        f"DefaultEndpointsProtocol={scheme};AccountName={account};"
        f"AccountKey={other_servers.AZURE_KEY};EndpointSuffix=core.azure.test"
    )
    with authority.secure(Proxy(azurite), host) if scheme == "https" else Proxy(azurite) as front:
        gateway.route(f"{scheme}://{host}", front.endpoint)
        use_pool(tender, f"az://{name}/pool")
    assert any(key.endswith(".pack") for key in container.keys())  # noqa: SIM118


# S3 Express


@pytest.fixture
def express(gateway, authority, minio, bucket, request):
    """A directory bucket, and a function that gives the URL of a prefix in it."""
    is_amazon = getattr(request, "param", None) == "amazon"
    if is_amazon:
        request.getfixturevalue("proxy_is_obeyed")
    domain = f"s3express-euw1-az1.{REGION}.amazonaws.com" if is_amazon else "express.test"
    query = f"region={REGION}" + ("" if is_amazon else f"&endpoint=https://{domain}")
    with authority.secure(ExpressFake(minio, bucket, "euw1-az1", REGION), f"*.{domain}") as fake:
        gateway.route(f"https://{fake.name}.{domain}", fake.endpoint)
        yield fake, f"s3://{fake.name}/{{}}?{query}".format
    # A client may ask for the bucket's settings, and must do without them.
    assert [one for one in fake.refusals if one[2] != "MethodNotAllowed"] == []


@pytest.mark.parametrize("express", ["amazon", "endpoint"], indirect=True)
def test_a_directory_bucket_holds_a_pool_with_one_session_for_a_command(trusting, express):
    fake, url = express
    use_pool(trusting, url("pool"))
    assert len(fake.sessions) == 3


def test_a_pool_is_read_in_order_from_listings_that_have_none(trusting, express, s3, gateway):
    fake, url = express
    use_pool(trusting, url("pool"))
    for number in range(1, 8):
        put(trusting, "count", {"number": str(number)})
    packs = keys(s3, fake.bucket, "pool/objects/")
    remove_a_version(trusting)
    assert set(keys(s3, fake.bucket, "pool/objects/")) <= set(packs)
    stranger = gateway.tender(trusting.folder / "stranger")
    stranger.variables = trusting.variables | {"HOME": str(stranger.home)}
    assert refs(stranger, "count") == [f"count@{number}" for number in range(1, 8)]
    assert stranger("cat", "count").stdout == "7"


def test_a_directory_bucket_is_a_destination_and_a_source(trusting, express, s3):
    fake, url = express
    export_in_parts(trusting, url("parts"))
    assert_exported(s3, fake.bucket, "parts")
    files = {f"folder-{number % 3}/{number}": noise(1000, number) for number in range(12)}
    for name, content in files.items():
        s3.put_object(Bucket=fake.bucket, Key=f"plain/{name}", Body=content)
    assert_imports(trusting, url("plain"), files)


def test_a_directory_bucket_is_a_tier(trusting, express):
    move_to_tier(trusting, express[1]("cold"))


def test_a_session_that_the_bucket_calls_expired_is_replaced(trusting, express):
    fake, url = express

    def is_of_the_first_session(request):
        return request.headers[SESSION_TOKEN] in list(fake.sessions)[:1]

    fake.reset()
    expired = fake.inject(faults.refuse(400, "ExpiredToken"), is_of_the_first_session, skip=1)
    fake.inject(fake.serve)
    trusting("init", url("pool"))
    assert expired.hits > 0


def test_a_refused_session_is_one_line(trusting, express):
    fake, url = express
    fake.reset()
    fake.inject(faults.refuse(403, "AccessDenied"))
    line = only_line(trusting("ls", "--pool", url("pool"), status=1))
    assert "AccessDenied" in line
    assert "<" not in line
