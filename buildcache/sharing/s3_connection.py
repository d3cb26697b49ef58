"""Sets up obstore's S3 client from the AWS_* variables: credentials, proxy and certificates."""

from __future__ import annotations

import functools
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildcache.disk import file_in_memory
from buildcache.sharing.address import Address
from buildcache.sharing.s3_failures import S3Failure, Trouble

if TYPE_CHECKING:
    from obstore.store import S3Store

# The variables of each way to get credentials, in the order in which obstore tries them.
_FIXED = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_WEB_IDENTITY = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")
_TASK_ROLE = ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",)
_POD_IDENTITY = ("AWS_CONTAINER_CREDENTIALS_FULL_URI",)
_LINK_LOCAL = "169.254.0.0/16,fd00:ec2::/32"
"""Where a cloud hands out credentials, which no proxy can reach."""


def connect(address: Address, silence: float) -> S3Store:
    from obstore.store import S3Store

    bucket, _, prefix = address.location.partition("/")
    config: Any = {"disable_bulk_delete": True, **_place()}
    options: Any = {
        "allow_http": config.get("aws_endpoint_url_s3", "").lower().startswith("http://"),
        "connect_timeout": timedelta(seconds=min(silence, 10)),
        "read_timeout": timedelta(seconds=silence),
        "timeout": timedelta(hours=1),
        **_proxy_and_certificates(),
    }
    return S3Store(
        bucket,
        prefix=prefix.strip("/") or None,
        config=config,
        client_options=options,
        **_credentials(address),
        retry_config={"max_retries": 0},  # It would also wait for a server that is not there.
    )


def _place() -> dict[str, str]:
    """These are checked here, as obstore panics at a URL or a header that is not valid."""
    place = {"region": _word("AWS_REGION") or _word("AWS_DEFAULT_REGION") or "us-east-1"}
    if not re.fullmatch(r"[\w.-]+", place["region"]):
        raise S3Failure(Trouble.LASTING, "AWS_REGION must be a name such as eu-west-1")
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if endpoint := _word(name):
            if not re.fullmatch(
                r"(?i)https?://([\w.-]+|\[[\da-f:]+\])(:\d+)?(/[\w./~%-]*)?", endpoint
            ):
                raise S3Failure(Trouble.LASTING, f"{name} must be a URL such as https://host:9000")
            return {**place, "aws_endpoint_url_s3": endpoint}
        if name in os.environ:  # It is empty, and obstore would use that.
            place["aws_endpoint_url_s3"] = f"https://s3.{place['region']}.amazonaws.com"
    return place


def _credentials(address: Address) -> dict[str, Any]:
    """Refuse what obstore would answer by asking the metadata service, unless that is wanted."""
    if address.anonymous:
        return {"skip_signature": True}
    for way in (_FIXED, _WEB_IDENTITY, _TASK_ROLE, _POD_IDENTITY):
        present = [name in os.environ for name in way]
        if any(present) if way is _FIXED else all(present):
            if lacking := [name for name in way if not _text(name)]:
                cause = f"set {' and '.join(lacking)}, or unset {' and '.join(way)}"
                raise S3Failure(Trouble.LASTING, f"its credentials are incomplete: {cause}")
            if way is _FIXED:
                return _fixed_credentials()
            return _token_file() if way is _POD_IDENTITY else {}
    if address.instance:
        return {}
    raise S3Failure(
        Trouble.LASTING,
        "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or a role's "
        "variables, or add ?credentials=instance or ?anonymous=true",
    )


def _fixed_credentials() -> dict[str, Any]:
    """Left to itself, obstore would keep a line end, and send a token that is empty."""
    given = {
        "access_key_id": _word("AWS_ACCESS_KEY_ID"),
        "secret_access_key": _text("AWS_SECRET_ACCESS_KEY"),
        "token": _word("AWS_SESSION_TOKEN") or _word("AWS_TOKEN") or None,
        "expires_at": None,
    }
    return {"credential_provider": lambda: given}


def _token_file() -> dict[str, str]:
    """obstore takes the token only from a file, and without one ignores the container's URI."""
    path = _text("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
    token = _text("AWS_CONTAINER_AUTHORIZATION_TOKEN")
    return {
        "container_authorization_token_file": path or (_in_memory(token) if token else os.devnull)
    }


@functools.cache
def _in_memory(text: str) -> str:
    descriptor = file_in_memory("token")
    os.write(descriptor, text.encode())
    return f"/proc/self/fd/{descriptor}"


def _proxy_and_certificates() -> dict[str, str]:
    """obstore reads these from the environment only if it is given no options at all."""
    options = {
        "proxy_url": _text("AWS_PROXY_URL"),
        "proxy_excludes": f"{_LINK_LOCAL},{_text('AWS_PROXY_EXCLUDES')}",
        "proxy_ca_certificate": _certificate("AWS_PROXY_CA_CERTIFICATE"),
        "root_certificate": _certificate("AWS_CA_BUNDLE"),
    }
    return {name: value for name, value in options.items() if value}


def _certificate(variable: str) -> str:
    """The variable holds PEM text, or names a file that does."""
    value = _text(variable)
    if not value or "-----BEGIN" in value:
        return value
    try:
        return Path(value).read_text("latin-1")
    except OSError as error:
        raise S3Failure(Trouble.LASTING, f"cannot read {variable}: {error.strerror}") from None


def _text(variable: str) -> str:
    """Without the line end that a value from a file often has."""
    return os.environ.get(variable, "").strip()


def _word(variable: str) -> str:
    if not re.fullmatch("[!-~]*", value := _text(variable)):
        raise S3Failure(Trouble.LASTING, f"{variable} holds a space or a character outside ASCII")
    return value
