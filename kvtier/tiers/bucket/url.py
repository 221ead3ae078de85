"""Checks the settings that name a bucket. No message quotes a value that may hold a key."""

import re
from contextlib import suppress
from urllib.parse import urlsplit


def parse_url(url: str) -> tuple[str, str]:
    """The bucket, and the prefix, which is empty or ends with a slash."""
    match = re.fullmatch(r"s3://([\w.-]{3,255})(?:/([^\x00-\x1f]{0,512}))?", url, re.ASCII)
    parts = (match[2] or "").strip("/").split("/") if match else []
    if not match or (parts != [""] and {"", ".", ".."} & set(parts)):
        shown = "its value" if "@" in url else repr(url)
        raise ValueError(f"{shown} is not of the form s3://BUCKET/PREFIX")
    if match[1].endswith(("--x-s3", "--xa-s3")):
        raise ValueError(
            f"{match[1]} is an S3 Express directory bucket, which lists its keys in no order and "
            "can't resume a listing after a key; use a general purpose bucket"
        )
    return match[1], "".join(f"{part}/" for part in parts if part)


def check_endpoint(endpoint: str) -> str:
    if "@" in endpoint or "?" in endpoint:
        raise ValueError("it must hold no credentials and no query; keys go in AWS_* variables")
    with suppress(ValueError):
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return endpoint
    raise ValueError(f"{endpoint!r} is not of the form https://HOST[:PORT]")
