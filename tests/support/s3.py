"""A real S3 server, SeaweedFS, on the loopback interface.

Name this module in `pytest_plugins`, or import both `s3_server` and `s3` into a conftest.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools/seaweedfs/bin"
_ACCESS_KEY, _SECRET_KEY = "test-access-key", "test-secret-key"
_BUCKET = "cache"


class S3(NamedTuple):
    url: str
    env: dict[str, str]
    """The variables that reach the server. They are also set for the length of the test."""


def free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def variables(port):
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_STS": f"{endpoint}/sts",
        "AWS_METADATA_ENDPOINT": f"{endpoint}/metadata",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "NO_PROXY": "127.0.0.1",
    }


def use_only(env, monkeypatch):
    """Set these variables and no other AWS or proxy ones, so that no client looks elsewhere."""
    for name in [name for name in os.environ if re.match("(?i)AWS_|.*_proxy$", name)]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The variables of a server with one bucket."""
    weed = shutil.which("weed") or shutil.which("weed", path=_TOOLS)
    if weed is None:
        pytest.skip(
            "needs SeaweedFS: micromamba create -p .tools/seaweedfs -c conda-forge seaweedfs"
        )
    pytest.importorskip("obstore")
    with _serving(weed, tmp_path_factory.mktemp("s3")) as env:
        yield env


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty remote of the test's own."""
    use_only(s3_server, monkeypatch)
    return S3(f"s3://{_BUCKET}/{os.urandom(6).hex()}", s3_server)


@contextmanager
def _serving(weed, folder):
    credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
    identities = [
        {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        },
        {"name": "anonymous", "actions": ["Read", "List"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    services = ("master", "volume", "filer", "s3")
    flags = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [
        *(weed, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=16"),
        *("-s3.config=s3.json", "-s3.port.iceberg=0", "-master.raftHashicorp"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    env = variables(ports["s3.port"])
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log) as server,
    ):
        try:
            _await_writes(server, env, folder / "log")
            yield env
        finally:
            server.kill()
            for service in services:  # No flag moves these sockets into our folder.
                port = ports[f"{service}.port.grpc"]
                Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


def _await_writes(server, env, log):
    """The first write makes the bucket and its volume. The next can stall for 15 seconds."""
    from obstore.store import S3Store

    deadline = time.monotonic() + 90
    with pytest.MonkeyPatch.context() as patch:
        use_only(env, patch)
        client = S3Store(
            _BUCKET, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )
        while True:
            try:
                for name in "abc":
                    client.put(name, bytes(100_000))
                return
            except Exception as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"SeaweedFS did not start: {error}\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
