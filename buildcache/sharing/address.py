"""A remote's URL and its options. Errors do not quote the URL, which might hold credentials."""

import re
from typing import NamedTuple

from buildcache.errors import UsageError

_QUERY = re.compile(r"\?(\w+=[^/?]*)$")
_FLAG = {"true": True, "1": True, "false": False, "0": False}
_OPTIONS = {"read_only": _FLAG, "anonymous": _FLAG, "credentials": {"instance": True}}


class Address(NamedTuple):
    scheme: str
    location: str
    read_only: bool
    anonymous: bool
    instance: bool
    """Whether the machine's metadata service may be asked for credentials."""

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.location}"


def parse(url: str) -> Address:
    scheme, _, location = url.strip().partition("://")
    if scheme not in ("s3", "file"):
        raise UsageError("a remote is s3://bucket/prefix or file:///path")
    options = dict.fromkeys(_OPTIONS, False)
    if query := _QUERY.search(location):
        location = location[: query.start()]
        for name, _, value in (pair.partition("=") for pair in query[1].lower().split("&")):
            if value not in _OPTIONS.get(name, ()):
                raise UsageError(
                    "a remote's options are read_only and anonymous, true or false, "
                    "and credentials=instance"
                )
            options[name] = _OPTIONS[name][value]
    if options["anonymous"] and options["credentials"]:
        raise UsageError("a remote takes anonymous=true or credentials=instance, not both")
    if scheme == "file" and not location.startswith("/"):
        raise UsageError("a remote folder needs an absolute path, as in file:///srv/cache")
    if scheme == "s3" and not re.fullmatch(r"(?a)[\w.-]+(/[^?]*)?", location):
        raise UsageError(
            "an S3 remote is s3://bucket/prefix; credentials go in the AWS_* variables, not the URL"
        )
    return Address(scheme, location, *options.values())
