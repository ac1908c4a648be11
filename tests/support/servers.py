"""Servers on loopback, with dummy keys, that end with their `with` block."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request

import boto3

KEY, SECRET = "testkey", "testsecret123"
S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if result := condition():
            return result
        time.sleep(0.05)
    raise TimeoutError(f"gave up waiting for {what}")


def answers(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=2):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def serving(command, env=None):
    quiet = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    server = subprocess.Popen(command, env=env, **quiet)
    try:
        yield server
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def minio(folder, niceness=0):
    """Yields its endpoint."""
    address = f"127.0.0.1:{free_port()}"
    variables = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = ["minio", "server", "--address", address, "--certs-dir", f"{folder}/certs"]
    with serving(["nice", "-n", str(niceness), *command, f"{folder}/data"], os.environ | variables):
        wait_until(lambda: answers(f"http://{address}/minio/health/cluster"), "MinIO")
        yield f"http://{address}"


def s3_client(endpoint):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


def unfinished_uploads(s3, bucket):
    """Their keys. Asked for no key, MinIO lists the uploads of every bucket."""

    def keys(**only):
        uploads = s3.list_multipart_uploads(Bucket=bucket, **only).get("Uploads", [])
        return {upload["Key"] for upload in uploads}

    return {key for key in keys() if keys(Prefix=key)}
