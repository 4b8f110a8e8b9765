"""The claim check's stores: a directory, SeaweedFS for S3, and Azurite for Azure Blob.

Every URL includes an endpoint and a static key, so that no client tries to discover either.
"""

import base64
import hmac
import http.client
import json
import subprocess
from email.utils import formatdate
from urllib.parse import urlencode

ACCOUNT = "surebus"
SECRET = "only-for-the-tests"
BUCKET = "claims"


def start_blob_store(kind, directory, cleanup):
    """Returns a function from a key prefix to a store URL. `cleanup` stops the server."""
    start = {"local": create_local_store, "s3": start_s3, "azure": start_azure}[kind]
    directory.mkdir()
    return start(directory, cleanup)


def create_local_store(directory, _cleanup):
    return lambda prefix: (directory / prefix).as_uri()


def start_s3(directory, cleanup):
    identity = {
        "name": ACCOUNT,
        "credentials": [{"accessKey": ACCOUNT, "secretKey": SECRET}],
        # SeaweedFS creates a bucket on an administrator's first put.
        "actions": ["Admin"],
    }
    config = json.dumps({"identities": [identity]})
    port = start_server("s3", directory, "s3.json", config, cleanup)
    settings = {
        "endpoint": f"http://127.0.0.1:{port}",
        "region": "us-east-1",
        "access_key_id": ACCOUNT,
        "secret_access_key": SECRET,
        "allow_http": "true",
    }
    return lambda prefix: f"s3://{BUCKET}/{prefix}?{urlencode(settings)}"


def start_azure(directory, cleanup):
    key = base64.b64encode(SECRET.encode()).decode()
    port = start_server("azurite", directory, "accounts", f"{ACCOUNT}:{key}", cleanup)
    create_container(port)
    settings = {
        "endpoint": f"http://127.0.0.1:{port}/{ACCOUNT}",
        "account_name": ACCOUNT,
        "credential_type": "access_key",
        "access_key": key,
        "allow_http": "true",
    }
    return lambda prefix: f"az://{BUCKET}/{prefix}?{urlencode(settings)}"


def start_server(name, directory, config_file, config, cleanup):
    """Returns the server's port."""
    (directory / "config").mkdir()
    (directory / "config" / config_file).write_text(config)
    cleanup.callback(subprocess.run, ["scripts/brokers", "kill", name, directory])
    subprocess.run(["scripts/brokers", "start", name, directory], check=True)
    return int((directory / "client.port").read_text())


def create_container(port):
    """Signs the request with Shared Key, since the standard library has no Azure client."""
    path = f"/{ACCOUNT}/{BUCKET}"
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    signed_headers = "".join(f"{name}:{value}\n" for name, value in headers.items())
    # The 11 standard headers of the signature are empty.
    text = "PUT" + "\n" * 12 + f"{signed_headers}/{ACCOUNT}{path}\nrestype:container"
    signature = base64.b64encode(hmac.digest(SECRET.encode(), text.encode(), "sha256"))
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature.decode()}"
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("PUT", f"{path}?restype=container", headers=headers)
    response = connection.getresponse()
    assert response.status == 201, (
        f"Azurite answered {response.status}: {response.read()}"
    )
    connection.close()
