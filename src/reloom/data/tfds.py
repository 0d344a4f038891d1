"""Copies the text of a TensorFlow Datasets split to JSON Lines, which is then read like any other file."""

import contextlib
import json
import logging
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from reloom.data.download import fetched_once
from reloom.errors import UserError

logger = logging.getLogger(__name__)

PREFIX = "tfds:"


def fetch_split(source: str) -> Path:
    """`source` is `tfds:NAME[:SPLIT]`. The name may have a config and a version, as in `name/config:1.0.0`."""
    match = re.fullmatch(r"([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?", source.removeprefix(PREFIX))
    if not match:
        raise UserError(f"{source} names no data set. Write tfds:NAME or tfds:NAME:SPLIT.")
    name, split = match[1], match[2] or "train"
    return fetched_once(f"{PREFIX}{name}:{split}", lambda target: _copy(name, split, target))


def _copy(name: str, split: str, target: Path) -> None:
    import tensorflow_datasets as tfds

    logger.info(f"Copying the {split} split of {name} from TensorFlow Datasets to {target.with_suffix('')}.")
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
        try:
            builder = tfds.builder(name, try_gcs=False)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
            records = builder.as_dataset(split=split, shuffle_files=False)
        except tfds.core.DatasetNotFoundError:
            raise UserError(f"TensorFlow Datasets has no data set {name}. Check the name in its catalogue.") from None
        except Exception as error:  # A changed download and a bad archive each have a kind that TFDS does not export.
            raise UserError(
                f"Cannot load {PREFIX}{name}:{split}: {str(error).strip()[:500]}\n"
                "Check the name and the split, or prepare the data set with `tfds build` first. "
                "If its source has changed, download the files yourself and give their path."
            ) from None
        with target.open("w", encoding="utf-8", errors="surrogateescape") as file:
            for record in tfds.as_numpy(records):
                file.write(json.dumps(_plain(record), ensure_ascii=False) + "\n")


def _plain(value: Any) -> Any:
    """Text and single numbers, in their structure. Images and other arrays become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # The reader reports bytes that are not UTF-8.
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else None
