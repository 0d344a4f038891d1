"""Fetches a URL into the user's cache, once."""

import logging
import urllib.parse
from collections.abc import Callable
from pathlib import Path

import filelock

from reloom.atomic import staged_file
from reloom.data.entries import digest
from reloom.data.notes import progress
from reloom.errors import UserError
from reloom.resources import user_cache

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30  # To connect, and between one piece of the answer and the next.
MAX_DOWNLOAD_BYTES = 256 << 30


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """The URL without its password and its query, which may hold a token."""
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError as error:
        raise UserError(f"A URL is malformed ({error}). Check the address.") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def download(url: str) -> Path:
    return fetched_once(url, lambda target: _fetch(url, target))


def fetched_once(key: str, fetch: Callable[[Path], None]) -> Path:
    """The file that `fetch` writes. It appears whole or not at all, and is kept for later runs."""
    path = user_cache() / "downloads" / digest(key)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with staged_file(path, sole_writer=True) as draft:
                    fetch(draft)
    return path


def _fetch(url: str, target: Path) -> None:
    import requests

    name = public_name(url)
    logger.info(f"Downloading {name} to {target.parent}.")
    try:
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS, headers={"Accept-Encoding": "identity"}) as reply:
            if reply.status_code != 200:
                raise UserError(f"Cannot download {name}: HTTP {reply.status_code} {reply.reason}. Check the address.")
            declared = reply.headers.get("Content-Length", "")
            total = int(declared) if declared.isdecimal() else None
            with target.open("wb") as file, progress("Downloading", total) as advance:
                for block in reply.iter_content(1 << 16):
                    if not file.tell() and block.lstrip().lower().startswith((b"<!doctype html", b"<html")):
                        raise UserError(f"{name} is a web page. Give the address of the raw file itself.")
                    if max(total or 0, file.tell() + len(block)) > MAX_DOWNLOAD_BYTES:
                        raise UserError(
                            f"{name} is over the download limit of {MAX_DOWNLOAD_BYTES >> 30} GiB. "
                            "Download it yourself and give its path."
                        )
                    advance(file.write(block))
    except requests.RequestException as error:
        # The error's own text would repeat the query.
        if isinstance(error, requests.Timeout) or "timed out" in str(error):
            cause = f"no answer within {TIMEOUT_SECONDS:g} seconds"
        elif isinstance(error, requests.exceptions.ChunkedEncodingError):
            cause = "the connection broke before the end"
        else:
            cause = f"the request failed ({type(error).__name__})"
        raise UserError(
            f"Cannot download {name}: {cause}. Check the address and try again, or download it and give its path."
        ) from None
