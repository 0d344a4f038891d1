"""Fetches URLs into the user's cache. A URL's password and query are used for the request, and go nowhere else."""

import contextlib
import email.utils
import hashlib
import http.client
import json
import logging
import re
import shutil
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from reloom.atomic import staged_file
from reloom.data.entries import digest, file_digest
from reloom.data.notes import progress
from reloom.errors import UserError, without_secrets
from reloom.resources import user_cache

if TYPE_CHECKING:
    import requests

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30  # To connect, and between one piece of the answer and the next.
MAX_DOWNLOAD_BYTES = 256 << 30
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[^:\[\]]*)(:\d+)?")
_SECRETS = re.compile(r"[^/\s'\"]*:(?!//)\S*@|\?[^\s'\"]*=[^\s'\"]*|(?<=//)[^/\s]*@")


def is_url(name: str) -> bool:
    """Whether it is one that can be fetched."""
    return name.lower().startswith(("http://", "https://"))


def public_name(name: str) -> str:
    """A URL of any scheme without its password and its query, which may hold a token. Other names stay as they are.

    So does a public name with `#2` after it, which tells apart URLs that differ only in their secrets.
    """
    if not _SCHEME.match(name):
        return name
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(name)
        _, has_login, host = parts.netloc.rpartition("@")
        if _HOST.fullmatch(host) and not (has_login and "@" in parts.path):  # Else a password runs on past a slash.
            public = f"{parts.scheme}://{host}{parts.path}"
            return name if re.fullmatch(re.escape(public) + r"#\d+", name) else public
    raise UserError(
        "A URL is malformed. Check its host and port. In a password, write / as %2F, ? as %3F and # as %23; "
        "in the path after one, write @ as %40."
    )


def redacted(text: str) -> str:
    """For a message about what may be a mistyped URL."""
    return _SECRETS.sub("", without_secrets(text))


def download(url: str, revision: str | None = None) -> tuple[Path, str]:
    """The kept copy of a URL's content, and its revision: a digest, so that no later download replaces it.

    The copy of `revision` is used with no request, unless `url` has a secret part that never gave it.
    """
    if revision and (copy := _copy(revision)).is_file() and (url == public_name(url) or revision in _Origin(url).gave):
        return copy, revision
    origin = _Origin(url)
    with _locked(origin.path):
        revision = _fetch(url, _Origin(url))
    return _copy(revision), revision


def keep(path: Path, url: str | None = None) -> str:
    """Adopts a file as a kept copy, of the full `url` if that is known, and returns its revision."""
    revision = file_digest(path)
    _written_once(_copy(revision), lambda target: shutil.copyfile(path, target))
    if url:
        with _locked(_Origin(url).path):
            _Origin(url).record(revision, None)
    return revision


def fetched_once(key: str, fetch: Callable[[Path], None]) -> Path:
    """The file that `fetch` writes, for a key whose content never changes. It is kept for later runs."""
    return _written_once(user_cache() / "downloads" / digest(key), fetch)


def _written_once(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        with _locked(path):
            if not path.exists():
                with staged_file(path, sole_writer=True) as draft:
                    write(draft)
    return path


def _locked(path: Path) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_suffix(".lock"))


def _copy(revision: str) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", revision):  # It comes from a run folder, and must not lead to other files.
        raise UserError("The run's record of a download is damaged. Go on from its weights with -init_from.")
    return user_cache() / "downloads" / revision


class _Origin:
    """What a full URL has given on this machine."""

    def __init__(self, url: str) -> None:
        # A slow hash, since a password may be weak.
        key = hashlib.scrypt(url.encode(errors="replace"), salt=b"reloom", n=2**13, r=8, p=1, dklen=16)
        self.path = user_cache() / "downloads" / f"{key.hex()}.json"
        self.gave: list[str] = []  # Revisions, the latest last.
        self.validator: dict[str, str] | None = None  # The headers that identify the latest.
        with contextlib.suppress(OSError, ValueError):
            self.gave, self.validator = json.loads(self.path.read_bytes())

    def record(self, revision: str, validator: dict[str, str] | None) -> None:
        with staged_file(self.path, sole_writer=True) as draft:
            draft.write_text(json.dumps([[*(other for other in self.gave if other != revision), revision], validator]))


def _fetch(url: str, origin: _Origin) -> str:
    """The revision that the URL has now. Its content is read only if the headers do not prove it to be kept."""
    import requests

    name = public_name(url)
    known = origin.validator if origin.validator and _copy(origin.gave[-1]).is_file() else {}
    headers = {"Accept-Encoding": "identity"} | ({"If-None-Match": known["ETag"]} if "ETag" in known else {})
    try:
        with _unlogged(), requests.get(url, stream=True, timeout=TIMEOUT_SECONDS, headers=headers) as reply:
            status, validator = reply.status_code, _validator(reply.headers)
            if known and (status == 304 or (status == 200 and validator == known)):
                return origin.gave[-1]
            if status == 200:
                revision = _save(reply, name, origin.path.with_suffix(".part"))
                origin.record(revision, validator)
                return revision
            cause = f"HTTP {status} {http.client.responses.get(status, '')}".strip()
    except (requests.RequestException, ValueError) as error:
        if isinstance(error, requests.Timeout) or "timed out" in str(error):
            cause = f"no answer within {TIMEOUT_SECONDS:g} seconds"
        elif isinstance(error, requests.exceptions.ChunkedEncodingError):
            cause = "the connection broke before the end"
        else:
            cause = f"the request failed ({type(error).__name__})"
    # Raised out here, since the library's error repeats the URL.
    raise UserError(
        f"Cannot download {name}: {cause}. Check the address and try again, or download it and give its path."
    )


def _validator(headers: Mapping[str, str]) -> dict[str, str] | None:
    """These are compared here: a server that is asked `If-Modified-Since` overlooks a change to an older file."""
    modified, now = (email.utils.parsedate(headers.get(name)) for name in ("Last-Modified", "Date"))
    if modified and now and modified >= now:  # It may change again within this second, which no header would show.
        return None
    names = ("ETag", "Last-Modified", "Content-Length")
    return {name: headers[name] for name in names if name in headers} if modified or "ETag" in headers else None


def _save(reply: "requests.Response", name: str, part: Path) -> str:
    logger.info(f"Downloading {name} to {part.parent}.")
    declared = reply.headers.get("Content-Length", "")
    total, content = int(declared) if declared.isdecimal() else None, hashlib.sha256()
    with (
        staged_file(part, sole_writer=True) as draft,
        draft.open("wb") as file,
        progress("Downloading", total) as advance,
    ):
        for block in reply.iter_content(1 << 16):
            if not file.tell() and block.lstrip().lower().startswith((b"<!doctype html", b"<html")):
                raise UserError(f"{name} is a web page. Give the address of the raw file itself.")
            if max(total or 0, file.tell() + len(block)) > MAX_DOWNLOAD_BYTES:
                raise UserError(
                    f"{name} is over the download limit of {MAX_DOWNLOAD_BYTES >> 30} GiB. "
                    "Download it yourself and give its path."
                )
            content.update(block)
            advance(file.write(block))
    _written_once(
        _copy(content.hexdigest()), part.replace
    )  # One that is there stays, as another run may be reading it.
    part.unlink(missing_ok=True)
    return content.hexdigest()


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """The HTTP library logs each request's query."""

    def refuse(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for name in ("urllib3.connection", "urllib3.connectionpool"):
            logging.getLogger(name).addFilter(refuse)
            stack.callback(logging.getLogger(name).removeFilter, refuse)
        yield
