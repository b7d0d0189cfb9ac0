"""Real object stores on loopback, and buckets in them as a stock client sees them.

Cloud clients may look for credentials on the network, so these servers start only in a namespace
that has nothing but loopback: `.ci/stages/stores test|run` makes one.
"""

import base64
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests import rigs

KEY, SECRET = "testkey", "testsecret"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", base64.b64encode(b"a secret of the tests").decode()


def is_isolated():
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def minio(folder):
    """Yields its endpoint, as the others do."""
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = "minio server --quiet --certs-dir certs --address 127.0.0.1:{port} data"
    return _server(folder, command, variables, lambda at: _answers(at, "/minio/health/cluster"))


def azurite(folder):
    command = "azurite-blob --blobHost 127.0.0.1 --blobPort {port} --location data --silent"
    command += " --disableTelemetry --skipApiVersionCheck"
    return _server(folder, command, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"})


def rclone_s3(folder):
    """It ignores the conditions of a request, and checksums."""
    command = f"rclone serve s3 --config= --auth-key {KEY},{SECRET} --addr 127.0.0.1:{{port}} data"
    return _server(folder, command, {})


@contextmanager
def _server(folder, command, variables, is_ready=lambda port: True):
    if not is_isolated():
        raise RuntimeError("this network has more than loopback: start it by .ci/stages/stores")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = command.format(port=port).split()
    rigs.require(shutil.which(words[0]), f"needs {words[0]}")
    Path(folder, "data").mkdir(parents=True, exist_ok=True)
    log = Path(folder, "server.log")
    with log.open("ab") as output:
        environment = os.environ | variables | {"HOME": str(folder)}
        server = subprocess.Popen(
            words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=-2
        )

    def is_up():
        assert server.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0 and is_ready(port)

    try:
        rigs.wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def _answers(port, path):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
        return b" 200 " in client.recv(64)


class Bucket:
    """A new, empty one. With `variables` in the environment, a client's usual chain finds it."""

    scheme: str

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"{self.scheme}://{self.name}"


class S3Bucket(Bucket):
    scheme = "s3"

    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.client = _s3_client(endpoint)
        self.client.create_bucket(Bucket=self.name)

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


_s3_clients = {}  # each takes a tenth of a second to make


def _s3_client(endpoint):
    import botocore.config
    import botocore.session

    if endpoint not in _s3_clients:
        _s3_clients[endpoint] = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(request_checksum_calculation="when_required"),
        )
    return _s3_clients[endpoint]


class AzureBucket(Bucket):
    scheme = "az"

    def __init__(self, endpoint):
        from azure.storage.blob import ContainerClient

        super().__init__(endpoint)
        connection = (
            f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};"
            f"BlobEndpoint={endpoint}/{AZURE_ACCOUNT};"
        )
        self.variables = {"AZURE_STORAGE_CONNECTION_STRING": connection}
        self.client = ContainerClient.from_connection_string(connection, self.name)
        self.client.create_container()

    def keys(self):
        return sorted(self.client.list_blob_names())

    def read(self, key):
        return self.client.download_blob(key).readall()

    def write(self, key, data):
        self.client.upload_blob(key, data, overwrite=True)

    def delete(self, key):
        self.client.delete_blob(key)
