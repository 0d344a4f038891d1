"""The files of a Hugging Face model, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from reloom.errors import UserError

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}


class HubFiles:
    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source) if Path(source).is_dir() else None
        self._last_refusal = ""

    def find(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            self._last_refusal = str(error).strip().partition("\n")[0]
            return None

    def missing(self, what: str, remedy: str) -> UserError:
        if self.folder:
            return UserError(f"{self.source} has no {what}. {remedy}")
        return UserError(
            f"{self.source} is not a path here, and the Hugging Face Hub gave no {what} for it ({self._last_refusal}). "
            "Check the name and the connection; a private model needs HF_TOKEN."
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        except ValueError:
            pass
        raise UserError(f"{path} is damaged: it is not a JSON object. Copy or download it again.")

    def read_weights(self) -> dict[str, np.ndarray]:
        """The floating-point tensors of one file or of several shards, as float32."""
        if single := self.find(WEIGHTS_FILE):
            return _read_tensors(single)
        shards = (self.read_json(_INDEX_FILE) or {}).get("weight_map")
        if not isinstance(shards, dict):
            remedy = "A pytorch_model.bin is a pickle, and is not read: `save_pretrained` in transformers converts it."
            raise self.missing(WEIGHTS_FILE, remedy)
        weights: dict[str, np.ndarray] = {}
        for name in sorted({Path(str(shard)).name for shard in shards.values()}):
            if (path := self.find(name)) is None:
                raise self.missing(name, f"{_INDEX_FILE} lists it; copy the whole folder again.")
            weights |= _read_tensors(path)
        return weights


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    return {
        name: np.frombuffer(t["data"], _FLOATS[t["dtype"]]).reshape(t["shape"]).astype(np.float32, copy=False)
        for name, t in tensors
        if t["dtype"] in _FLOATS
    }
