"""The files of a Hugging Face model, in a folder or on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

from reloom.errors import RunError, UserError, from_os_error
from reloom.formats.tensors import FileTensor, list_tensors
from reloom.store.stored import Origin

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None and not name.endswith(".gz")


class HubFiles:
    """All the files of a Hub id come from one commit: that of the first to be fetched."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source, self._revision = source, revision
        path = Path(source).expanduser()
        self.folder = path if path.is_dir() else None
        self._has_found_any = False

    @property
    def origin(self) -> Origin:
        return Origin(str(self.folder.resolve())) if self.folder else Origin(self.source, self._revision)

    def find(self, name: str) -> Path | None:
        """None only if the file is known not to exist. A Hub that fails to answer raises."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        if path := _download(self.source, name, self._revision, self._has_found_any):
            self._revision, self._has_found_any = path.parent.name, True
        return path

    def missing(self, what: str, remedy: str) -> UserError:
        import huggingface_hub

        if not self.folder and huggingface_hub.is_offline_mode():
            return UserError(
                f"{self.source} is not a path here, and its {what} has not been downloaded. "
                "Check the name, and unset HF_HUB_OFFLINE."
            )
        if not self.folder and not self._has_found_any:
            return _unknown(self.source, f"has no {what} for it")
        return UserError(f"{self.source} has no {what}. {remedy}")

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        except (ValueError, RecursionError):
            pass
        raise UserError(f"{path} is damaged: it is not a JSON object. Copy or download it again.")

    def tensors(self) -> dict[str, FileTensor]:
        """Those of one file or of several shards. Only their headers are read."""
        if single := self.find(WEIGHTS_FILE):
            return list_tensors(single)
        shards = (self.read_json(INDEX_FILE) or {}).get("weight_map")
        if not isinstance(shards, dict):
            remedy = "A pytorch_model.bin is a pickle, and is not read: `save_pretrained` in transformers converts it."
            raise self.missing(WEIGHTS_FILE, remedy)
        tensors: dict[str, FileTensor] = {}
        for name in sorted({Path(str(shard)).name for shard in shards.values()}):
            if (path := self.find(name)) is None:
                raise self.missing(name, f"{INDEX_FILE} lists it; copy the whole folder again.")
            for key, tensor in list_tensors(path).items():
                if tensors.setdefault(key, tensor) is not tensor:
                    raise UserError(f"two shards of {self.source} hold {key}. Copy the whole folder again.")
        return tensors


def _download(repository: str, name: str, revision: str | None, is_known: bool) -> Path | None:
    """Until the model `is_known` to exist, a refusal is of its name, whichever file was asked for first."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except errors.HFValidationError:
        raise UserError(f"{repository} is neither a path here nor a Hub id, which looks like OWNER/NAME.") from None
    except errors.GatedRepoError:
        raise UserError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run "
            "`hf auth login` or set HF_TOKEN, and try again."
        ) from None
    except errors.RepositoryNotFoundError:
        raise _unknown(repository, "has no such model") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repository} has no revision {revision}. Download a copy, and give its folder.") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise _unknown(repository, f"refused {name if is_known else 'it'} with status {status}") from None
        # For a file that it has seen to be absent, the cache gives a marker that is not a path.
        was_absent = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision) is not None
        if status == 404 or was_absent or huggingface_hub.is_offline_mode():
            return None
        raise _unreachable(repository, name, f"status {status}" if status else cause) from None
    except (errors.HTTPError, RuntimeError, OSError) as error:  # A download broke off. hf_xet raises the last two.
        if isinstance(error, OSError) and from_os_error(error):
            raise
        raise _unreachable(repository, name, error) from None


def _unknown(repository: str, answer: str) -> UserError:
    return UserError(
        f"{repository} is not a path here, and the Hugging Face Hub {answer}. "
        "Check the name; a private or gated model needs `hf auth login` or HF_TOKEN."
    )


def _unreachable(repository: str, name: str, cause: object) -> RunError:
    return RunError(
        f"the Hugging Face Hub failed to give {name} of {repository} ({str(cause).strip().partition(chr(10))[0]}). "
        "Check the connection and try again. If the whole model was downloaded earlier, set HF_HUB_OFFLINE=1."
    )
