"""What went wrong with a request to S3, in one line that quotes no secret.

obstore tells statuses and transport errors apart only in its messages.
"""

import os
import re
from enum import Enum, auto


class Trouble(Enum):
    MISSING = auto()
    DENIED = auto()
    """Without the right to list the bucket, this is also the answer for a missing object."""
    BUSY = auto()
    SILENT = auto()
    LASTING = auto()


class S3Failure(Exception):
    def __init__(self, trouble: Trouble, cause: str) -> None:
        super().__init__(trouble, cause)
        self.trouble, self.cause = trouble, cause


_ENDPOINT = "check AWS_ENDPOINT_URL"
_REGION = "the bucket is in another region, so set AWS_REGION"
_EXPIRED = "the credentials have expired"
_MEANINGS = {
    "AuthorizationHeaderMalformed": _REGION,
    "IllegalLocationConstraintException": _REGION,
    "ExpiredToken": _EXPIRED,
    "ExpiredTokenException": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "InvalidToken": "check AWS_SESSION_TOKEN",
    "NoSuchBucket": "there is no such bucket",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY",
}
_TRANSPORT = (
    ("BareRedirect", Trouble.LASTING, f"the server answered with a redirect: {_REGION}"),
    ("TimedOut|timed out", Trouble.SILENT, "the server did not answer in time"),
    ("ConnectionRefused", Trouble.LASTING, f"the connection was refused: {_ENDPOINT}"),
    ("dns error", Trouble.LASTING, f"the server's name is unknown: {_ENDPOINT} and AWS_REGION"),
    ("Unreachable", Trouble.LASTING, "there is no route to the server"),
    ("InvalidCertificate", Trouble.LASTING, "a certificate is not trusted: see AWS_CA_BUNDLE"),
    ("InvalidMessage", Trouble.LASTING, f"the server does not speak TLS: {_ENDPOINT}"),
    ("BadScheme", Trouble.LASTING, "the server's URL must start with https://"),
    ("Tunnel", Trouble.LASTING, "the proxy refused to connect to the server"),
    ("kind: (Request|Interrupted|Body),", Trouble.BUSY, "the connection was lost"),
)
_SECRET_VARIABLES = re.compile("AWS_.*(KEY|KEY_ID|KEY_BASE64|TOKEN)")


def status_of(error: BaseException) -> int:
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else 0


def diagnose(error: BaseException) -> S3Failure:
    text = str(error)
    trouble, cause = _answer(error) if status_of(error) else _no_answer(text)
    if _is_about_credentials(text.partition("\n")[0]):
        if trouble in (Trouble.MISSING, Trouble.DENIED):
            trouble = Trouble.LASTING
        cause = f"cannot get credentials: {cause.removesuffix(f': {_ENDPOINT}')}"
    elif "refused:" in cause and os.environ.get("AWS_PROXY_URL"):
        cause += " and AWS_PROXY_URL"
    return S3Failure(trouble, cause)


def _answer(error: BaseException) -> tuple[Trouble, str]:
    status = status_of(error)
    code = found[1] if (found := re.search(r"<Code>(\w{1,60})</Code>", str(error))) else ""
    cause = f"the server answered {code or status}"
    if code in _MEANINGS:
        return Trouble.LASTING, f"{cause}: {_MEANINGS[code]}"
    if status == 404:
        return Trouble.MISSING, cause
    if status == 403 and code in ("", "AccessDenied"):
        return Trouble.DENIED, cause
    if status in (408, 429, 500, 502, 503, 504) or code == "RequestTimeout":
        return Trouble.BUSY, cause
    return Trouble.LASTING, cause


def _no_answer(text: str) -> tuple[Trouble, str]:
    for pattern, trouble, cause in _TRANSPORT:
        if re.search(pattern, text):
            return trouble, cause
    line = re.sub(r"://[^/\s]*@", "://", text.strip().partition("\n")[0])
    for name, value in os.environ.items():
        if _SECRET_VARIABLES.fullmatch(name) and value.strip():
            line = line.replace(value.strip(), "***")
    return Trouble.LASTING, line.removeprefix("Generic S3 error: ")[:300]


def _is_about_credentials(line: str) -> bool:
    """obstore hides the URL that it sends a web identity's token to."""
    uris = (
        os.environ.get(f"AWS_CONTAINER_CREDENTIALS_{kind}_URI") for kind in ("FULL", "RELATIVE")
    )
    marks = ("POST REDACTED", "token file", "/latest/api/token", "/security-credentials/")
    return any(mark in line for mark in (*marks, *(f"{uri} in " for uri in uris if uri)))
