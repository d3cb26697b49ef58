"""Credentials, proxies and certificates, against mocks that stand at every endpoint."""

import os

import pytest

from buildcache.errors import CacheFault
from buildcache.sharing import Remote
from tests.support.mock_s3 import ROLE, error, serving
from tests.support.stores import add, fingerprint, fork, wait

A = fingerprint("a")
TOKEN = "a-token-for-a-role"


@pytest.fixture
def cloud(mock_s3, certificate, monkeypatch, tmp_path):
    """Sets the variables of one way to a role, and gives the service that hands it out."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (token := tmp_path / "token").write_text(TOKEN)
    with serving(certificate) as service:
        container = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{service.endpoint}/container"}
        ways = {
            "web identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": "arn:role"},
            "pod identity": {**container, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token},
            "container with a token": {**container, "AWS_CONTAINER_AUTHORIZATION_TOKEN": TOKEN},
            "container": container,
            "instance": {},
        }
        endpoints = {
            "AWS_CA_BUNDLE": certificate,
            "AWS_ENDPOINT_URL_STS": f"{service.endpoint}/sts",
            "AWS_METADATA_ENDPOINT": f"{service.endpoint}/metadata",
        }

        def use(way):
            for name, value in (endpoints | ways[way]).items():
                monkeypatch.setenv(name, str(value))
            return service

        yield use


def signed_by_the_role(server):
    return server.requests and all(
        ROLE["AccessKeyId"] in request.headers["Authorization"]
        and request.headers["x-amz-security-token"] == ROLE["Token"]
        for request in server.requests
    )


@pytest.mark.parametrize(
    "way", ["web identity", "pod identity", "container with a token", "container"]
)
def test_a_role_is_taken_from_its_variables(mock_s3, cloud, ours, theirs, way):
    service = cloud(way)
    add(ours, "a", key="k")
    (remote := Remote(mock_s3.url)).push(ours)
    assert remote.fetch_key(theirs, "k") and signed_by_the_role(mock_s3)
    [asked] = service.requests
    shown = asked.query.get("WebIdentityToken") or asked.headers["Authorization"]
    assert shown == ("" if way == "container" else TOKEN)


@pytest.mark.slow
def test_a_forked_child_takes_the_role_too(mock_s3, cloud):
    cloud("container with a token")
    (remote := Remote(mock_s3.url)).peek(A)
    assert wait(fork(remote.peek, A)) == 0
    assert len(mock_s3.requests) == 2 and signed_by_the_role(mock_s3)


@pytest.mark.parametrize(
    "half",
    ["", "AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
)
def test_the_metadata_service_is_asked_only_on_request(mock_s3, cloud, monkeypatch, half):
    service = cloud("instance")
    if half:
        monkeypatch.setenv(half, "set")
    with pytest.raises(CacheFault, match=r"no credentials.*\?credentials=instance"):
        Remote(mock_s3.url).peek(A)
    assert Remote(f"{mock_s3.url}?anonymous=true").peek(A) is None
    assert not service.requests and "Authorization" not in mock_s3.requests.pop().headers
    assert Remote(f"{mock_s3.url}?credentials=instance").peek(A) is None
    assert service.requests[0].path.startswith("/metadata/") and signed_by_the_role(mock_s3)


@pytest.mark.parametrize("way", ["web identity", "pod identity", "instance"])
@pytest.mark.parametrize("answer", [error(403, "AccessDenied"), error(404, "NotFound")])
def test_a_role_that_is_refused_is_a_fault_and_not_a_miss(mock_s3, cloud, way, answer):
    cloud(way).interfere = lambda _: answer
    with pytest.raises(CacheFault, match="cannot get credentials: the server answered") as caught:
        Remote(f"{mock_s3.url}?credentials=instance").peek(A)
    assert TOKEN not in str(caught.value) and not mock_s3.requests


@pytest.mark.parametrize("way", ["web identity", "pod identity"])
def test_a_missing_token_file_is_named(mock_s3, cloud, tmp_path, way):
    cloud(way)
    (tmp_path / "token").unlink()
    with pytest.raises(CacheFault, match=f"cannot get credentials: .*{tmp_path / 'token'}"):
        Remote(mock_s3.url).peek(A)


@pytest.mark.parametrize("as_text", [True, False])
def test_a_proxy_and_its_certificate_are_honoured(mock_s3, certificate, monkeypatch, as_text):
    with serving(certificate) as proxy:
        monkeypatch.setenv("AWS_PROXY_URL", proxy.endpoint)
        with pytest.raises(CacheFault, match="certificate is not trusted"):
            Remote(mock_s3.url).peek(A)
        given = certificate.read_text() if as_text else str(certificate)
        monkeypatch.setenv("AWS_PROXY_CA_CERTIFICATE", given)
        assert Remote(mock_s3.url).peek(A) is None
        assert len(proxy.requests) == 1 and not mock_s3.requests
        monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.1")
        assert Remote(mock_s3.url).peek(A) is None
        assert len(proxy.requests) == len(mock_s3.requests) == 1


def test_values_may_end_as_lines_of_a_file_do(mock_s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session")
    for name in ("ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", os.environ[f"AWS_{name}"] + " \r\n")
    assert Remote(f"{mock_s3.url}\n").peek(A) is None
    assert mock_s3.requests[0].headers["x-amz-security-token"] == "session"


def test_an_empty_session_token_is_none(mock_s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    assert Remote(mock_s3.url).peek(A) is None
    assert "x-amz-security-token" not in mock_s3.requests[0].headers


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "https://127.0.0.1:{port}"),
        ("AWS_ACCESS_KEY_ID", "hunter2\nhunter2"),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_SESSION_TOKEN", "“hunter2”"),
        ("AWS_REGION", "eu/west"),
        ("AWS_CA_BUNDLE", "/nowhere/hunter2"),
    ],
)
def test_a_bad_variable_is_named_and_not_quoted(mock_s3, monkeypatch, capfd, name, value):
    monkeypatch.setenv(name, value.format(port=mock_s3.server_port))
    with pytest.raises(CacheFault, match=name) as caught:
        Remote(mock_s3.url).peek(A)
    assert "hunter2" not in str(caught.value) and "panicked" not in capfd.readouterr().err
