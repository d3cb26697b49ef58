"""Named objects in S3 or in a folder, through obstore, with every wait bounded."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from buildcache.errors import BuildCacheError, CacheFault, UsageError

QUICK_SECONDS = 3.0
"""The longest silence that is borne from the server, other than during a large upload."""
REST_SECONDS = 30.0
"""How long a remote that could not be reached is left alone."""

_TRANSFER_SECONDS = 120.0
_SMALL = 1 << 20
_OPTIONS = re.compile(r"\?(\w+=[^/?]*)$")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

_Request = TypeVar("_Request", bound=Callable[..., Any])
_obstore_is_inherited = False


def _note_fork() -> None:
    global _obstore_is_inherited
    _obstore_is_inherited = "obstore" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def _request(method: _Request) -> _Request:
    """Spare a remote that has just failed, and keep a forked child out of obstore."""

    @wraps(method)
    def request(bucket: "Bucket", *arguments: object) -> Any:
        resume, cause = bucket._failure
        if time.monotonic() < resume:
            raise CacheFault(cause)
        try:
            if not _obstore_is_inherited:
                return method(bucket, *arguments)
            from buildcache.sharing.relay import relay

            return relay(bucket._given_url, method.__name__, arguments)
        except CacheFault as fault:
            bucket._failure = (time.monotonic() + REST_SECONDS, str(fault))
            raise

    return cast(_Request, request)


class Bucket:
    def __init__(self, url: str) -> None:
        self.url, options = _parse(url)
        self._given_url = url
        self.read_only = options.get("read_only", False)
        self._anonymous = options.get("anonymous", False)
        if find_spec("obstore") is None:
            raise UsageError('a remote needs the extra "remote": pip install ".[remote]"')
        self._clients: dict[bool, Any] = {}
        self._failure = (0.0, "")

    @_request
    def tail(self, name: str, length: int) -> bytes:
        """An object's last bytes. Raises FileNotFoundError if there is no such object."""
        with self._client() as client:
            return bytes(client.get(name, options={"range": {"suffix": length}}).bytes())

    @_request
    def size(self, name: str) -> int:
        with self._client() as client:
            return int(client.head(name)["size"])

    @_request
    def ranges(self, name: str, starts: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        """Neighbouring ranges share a request."""
        with self._client() as client:
            found = client.get_ranges(name, starts=starts, lengths=lengths, coalesce=64 << 10)
            return [bytes(data) for data in found]

    @_request
    def put(self, name: str, data: bytes) -> None:
        with self._client(patient=len(data) > _SMALL, missing_ok=False) as client:
            client.put(name, data, use_multipart=False)

    @_request
    def names(self, folder: str) -> list[str]:
        """Newest first."""
        try:
            with self._client() as client:
                found = client.list(folder).collect()
        except FileNotFoundError:
            return []
        found.sort(key=lambda each: each["last_modified"], reverse=True)
        return [each["path"] for each in found]

    @contextmanager
    def _client(self, *, patient: bool = False, missing_ok: bool = True) -> Iterator[Any]:
        try:
            if patient not in self._clients:
                self._clients[patient] = self._connect(patient, create=not missing_ok)
            yield self._clients[patient]
        except BuildCacheError:
            raise
        except Exception as error:  # obstore raises both its own errors and built-in ones.
            if (
                missing_ok
                and isinstance(error, FileNotFoundError)
                and "NoSuchBucket" not in str(error)
            ):
                raise
            cause = f"cannot use the remote {self.url}: {_describe(error)}"
            raise CacheFault(cause) from None  # The original may quote credentials.

    def _connect(self, patient: bool, create: bool) -> Any:
        from obstore.store import LocalStore, S3Store

        scheme, _, location = self.url.partition("://")
        if scheme == "file":
            folder = _folder(location)
            if create:
                folder.mkdir(parents=True, exist_ok=True)
            os.listdir(folder)  # Tells a folder that is not there yet from one that cannot be used.
            return LocalStore(folder)
        if not self._anonymous and not all(map(os.environ.get, _SECRET_VARIABLES[:2])):
            # Without them, the client would go and ask the machine's metadata service.
            raise CacheFault(
                f"cannot use the remote {self.url}: set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or add ?anonymous=true"
            )
        bucket, _, prefix = location.partition("/")
        config: Any = {"skip_signature": True} if self._anonymous else {}
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = next(filter(None, map(os.environ.get, variables)), "")
        return S3Store(
            bucket,
            prefix=prefix.strip("/") or None,
            config=config,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": timedelta(seconds=QUICK_SECONDS),
                "read_timeout": timedelta(seconds=_TRANSFER_SECONDS if patient else QUICK_SECONDS),
                "timeout": timedelta(seconds=_TRANSFER_SECONDS),
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=QUICK_SECONDS / 2)},
        )


def _parse(url: str) -> tuple[str, dict[str, bool]]:
    """Errors do not quote the URL, which might hold credentials."""
    scheme, _, location = url.partition("://")
    if scheme not in ("s3", "file"):
        raise UsageError("a remote is s3://bucket/prefix or file:///path")
    options = {}
    if query := _OPTIONS.search(location):
        location = location[: query.start()]
        for name, _, value in (pair.partition("=") for pair in query[1].split("&")):
            if name not in ("read_only", "anonymous") or value.lower() not in _FLAGS:
                raise UsageError("a remote's options are read_only and anonymous, true or false")
            options[name] = _FLAGS[value.lower()]
    if scheme == "file" and not location.startswith("/"):
        raise UsageError("a remote folder needs an absolute path, as in file:///srv/cache")
    if scheme == "s3" and not re.fullmatch(r"[\w.-]+(/[^?]*)?", location):
        raise UsageError(
            "an S3 remote is s3://bucket/prefix; credentials go in the AWS_* variables, not the URL"
        )
    return f"{scheme}://{location}", options


def _folder(location: str) -> Path:
    """Percent escapes are decoded, as in any URL, unless the path exists just as it is typed."""
    return Path(location if os.path.exists(location) else unquote(location))


def _describe(error: Exception) -> str:
    text = str(error)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return f"the server answered {code[1]}"
    if re.search("TimedOut|timed out", text):
        return "the server did not answer in time"
    if "ConnectionRefused" in text:
        return "the connection was refused"
    text = re.sub(r"://[^/\s]*@", "://", text.strip().partition("\n")[0])
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "***")
    return text[:300]
