"""Numbers, as people read them."""

from datetime import datetime

_SIZE_UNITS = ("KiB", "MiB", "GiB", "TiB")


def size(count: float) -> str:
    text = f"{count:.0f} B"
    for unit in _SIZE_UNITS:
        if count >= 1024:
            count /= 1024
            text = f"{count:.1f} {unit}"
    return text


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


def counted(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def short(fingerprint: str) -> str:
    return fingerprint[:12]
