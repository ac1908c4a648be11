import uuid

import pytest
from support import servers
from support.command import Tender, need_program


@pytest.fixture
def tender(tmp_path):
    """On a new pool in the folder `pool`."""
    command = Tender(tmp_path, TENDER_POOL=str(tmp_path / "pool"))
    command("init")
    return command


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a MinIO server."""
    need_program("minio")
    with servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(minio):
    """The name of a new bucket there."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    servers.s3_client(minio).create_bucket(Bucket=name)
    return name
