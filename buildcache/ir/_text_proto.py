"""Parses protobuf's text format, for dumps."""

from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from buildcache.errors import ModelError

_Parsed = TypeVar("_Parsed", bound=Message)


def parse_text(
    data: memoryview, message: _Parsed, label: str, *, allow_unknown_field: bool = False
) -> _Parsed:
    try:
        text = str(data, "utf-8-sig")
        return text_format.Parse(text, message, allow_unknown_field=allow_unknown_field)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = str(error)[:160].encode("unicode_escape").decode()
        raise ModelError(f"{label} is a truncated or damaged text dump: {cause}") from None
