"""Checks where an export is to go, loads the checkpoint, and hands both to a format."""

import importlib
import logging
from typing import Any

from reloom.errors import UserError
from reloom.export import folder
from reloom.store import files
from reloom.store.loading import load_model

logger = logging.getLogger(__name__)

DEFAULT_PARENT = "export/out"


def export_model(
    directory: str, form: str = "bundle", out: str | None = None, checkpoint: str = "best", trust_code: bool = False
) -> dict[str, Any]:
    exporter = importlib.import_module(f"reloom.export.{form}")
    source = files.locate(directory)
    target: Any = files.locate(f"{DEFAULT_PARENT}/{source.name}-{form}" if out is None else out)
    if form != "bundle" or not files.is_remote(target):
        target = folder.local_folder(target)
    if str(target) == str(source if files.is_remote(source) else source.resolve()):
        raise UserError(f"-out is {target}, the folder being exported. Give it another.")
    if form == "savedmodel":
        target = exporter.next_version(target)
    elif not files.is_remote(target):
        folder.require_replaceable(target, form)
    loaded = load_model(directory, checkpoint, trust_code)
    logger.info(f"Exporting step {loaded.step} of {loaded.name} ({loaded.model.name}) as {form}.")
    difference = exporter.export(loaded, target)
    return {"format": form, "out": str(target), "step": loaded.step, "largest_logit_difference": difference}
