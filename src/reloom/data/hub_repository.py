"""One commit of a data set on the Hugging Face Hub: its listing, its card and its files."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reloom.data import download
from reloom.data.notes import counted
from reloom.errors import RunError, UserError

logger = logging.getLogger(__name__)

PREFIX = "hf:"
_CARD = "README.md"

Files = dict[str, Path]  # By a name for messages.


class Repository:
    def __init__(self, repository: str, revision: str | None, commits: dict[str, str]) -> None:
        """A commit that `commits` lacks is asked of the Hub, or else of its cache, and added."""
        import huggingface_hub

        self.name, self._id = f"{PREFIX}{repository}" + f"@{revision}" * bool(revision), repository
        self.commit = commits.get(self.name, "")
        with self._explaining():
            self.commit = commits[self.name] = self.commit or (
                huggingface_hub.HfApi().resolve_revision(repository, repo_type="dataset", revision=revision).resolved
            )
            listing = download.fetched_once(f"{PREFIX}{repository}@{self.commit}", self._list)
        self._sizes: dict[str, int] = json.loads(listing.read_bytes())
        self.paths = sorted(path for path in self._sizes if not re.search(r"(^|/)(\.|__)", path))
        self.configs = self._read_card() if _CARD in self._sizes else {}

    def fetch(self, paths: Sequence[str]) -> Files:
        import huggingface_hub

        cached = {
            path: huggingface_hub.try_to_load_from_cache(self._id, path, revision=self.commit, repo_type="dataset")
            for path in paths
        }
        if missing := [path for path, found in cached.items() if not isinstance(found, str)]:
            if (size := sum(self._sizes[path] for path in missing)) > download.MAX_DOWNLOAD_BYTES:
                raise UserError(
                    f"{self.name} is over the download limit of {download.MAX_DOWNLOAD_BYTES >> 30} GiB. "
                    "Name a smaller config, or download some of its files and give their folder."
                )
            logger.info(f"Downloading {counted(len(missing), 'file')} of {self.name} ({size / 1e6:,.1f} MB).")
        return {f"{self.name}/{path}": self._download(path) for path in paths}

    def _list(self, target: Path) -> None:
        import huggingface_hub

        tree = huggingface_hub.HfApi().list_repo_tree(
            self._id, recursive=True, revision=self.commit, repo_type="dataset"
        )
        target.write_text(json.dumps({entry.path: entry.size for entry in tree if hasattr(entry, "size")}))

    def _download(self, path: str) -> Path:
        import huggingface_hub

        with self._explaining():
            return Path(huggingface_hub.hf_hub_download(self._id, path, revision=self.commit, repo_type="dataset"))

    def _read_card(self) -> dict[str, dict[str, Any]]:
        import huggingface_hub

        path = self._download(_CARD)
        with self.reading_card():
            configs = (huggingface_hub.metadata_load(path) or {}).get("configs") or []
            # Older cards list bare names here, which say nothing of the files.
            return {str(config["config_name"]): config for config in configs if not isinstance(config, str)}

    @contextlib.contextmanager
    def reading_card(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A card is free-form YAML, which may be wrong in any way.
            raise UserError(
                f"the configs in the {_CARD} of {self.name} are malformed ({_first_line(error)}). "
                "Download the data yourself, and give its path."
            ) from None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        import huggingface_hub
        from huggingface_hub import errors

        login = "`hf auth login` or HF_TOKEN"
        try:
            yield
        except errors.HFValidationError:
            raise UserError(f"{self.name} names no data set. Write hf:OWNER/NAME.") from None
        except (errors.HTTPError, errors.RevisionResolutionError, errors.EntryNotFoundError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Of the local disk.
                raise
            cause = error if isinstance(error, errors.HTTPError) else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if huggingface_hub.is_offline_mode():
                message = "has not been downloaded, and HF_HUB_OFFLINE is set. Unset it, and run again"
            elif isinstance(cause, errors.GatedRepoError):
                message = f"is gated. Accept its terms at https://huggingface.co/datasets/{self._id}, and use {login}"
            elif isinstance(cause, errors.RevisionNotFoundError) and self.commit:
                message = (
                    f"no longer has the commit {self.commit}, which this run began with, and no whole copy is cached "
                    "here. Restore the Hugging Face cache, or go on from the run's weights with -init_from"
                )
            elif isinstance(cause, errors.RevisionNotFoundError):
                message = "is not a branch, tag or commit of that data set. Check what follows the @"
            elif status in (401, 403, 404):
                message = f"is not on the Hub, or is private (status {status}). Check the name, or use {login}"
            else:
                raise RunError(
                    f"the Hugging Face Hub failed to give {self.name} "
                    f"({f'status {status}' if status else _first_line(cause)}). Check the connection and try again."
                ) from None
            raise UserError(f"{self.name} {message}.") from None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
