import signal
import threading

import pytest
from support import other_servers, servers
from support.certificates import Authority
from support.cluster import LAYOUT, Cluster
from support.command import Tender, need_program
from support.gateway import Gateway
from support.jobs import need_modules
from support.link import Link
from support.proxy import Proxy
from support.trees import write

# A shell's background job ignores SIGINT and `nohup` ignores SIGHUP. Every process that a test
# starts would inherit that, but it does not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def tender(tmp_path):
    """On a new pool in the folder `pool`."""
    command = Tender(tmp_path, TENDER_POOL=str(tmp_path / "pool"))
    command("init")
    return command


@pytest.fixture
def pool(tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def cluster(tender):
    write(tender.folder, {"tender.toml": LAYOUT})
    with Cluster(tender) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def azurite():
    need_program("azurite-blob")
    with other_servers.azurite() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a MinIO server."""
    need_program("minio")
    with servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(minio):
    """The name of a new bucket there."""
    return servers.new_bucket(servers.s3_client(minio))


@pytest.fixture
def proxy(minio):
    with Proxy(minio) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def gateway():
    with Gateway() as gateway:
        yield gateway


@pytest.fixture
def link(minio):
    with Link(minio) as link:
        threading.Thread(target=link.serve_forever, args=(0.05,), daemon=True).start()
        yield link
        link.flowing.set()
        link.shutdown()


@pytest.fixture
def remote(tmp_path, link, bucket):
    """Tender, with its pool on the far side of the link."""
    pool = f"s3://{bucket}?endpoint=http://127.0.0.1:{link.server_address[1]}"
    tender = Tender(tmp_path, TENDER_POOL=pool)
    tender("init")
    return tender


@pytest.fixture
def counted(tmp_path, proxy, bucket):
    """Tender, with its pool behind the proxy."""
    tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={proxy.endpoint}")
    tender("init")
    return tender


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small GPT-2, as `save_pretrained` writes it."""
    need_modules("transformers")
    import transformers

    folder = tmp_path_factory.mktemp("model")
    config = transformers.GPT2Config(
        vocab_size=8000, n_positions=64, n_embd=256, n_layer=3, n_head=4
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
