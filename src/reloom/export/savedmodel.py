"""Exports a TensorFlow SavedModel, as the next numbered version in a folder that TensorFlow Serving can watch."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from reloom.atomic import staged
from reloom.compat import load_tensorflow
from reloom.errors import UserError
from reloom.export import checking, folder
from reloom.export.prompting import framing, prompting_record, standalone_tokenizer
from reloom.export.serving_graph import ServingGraph
from reloom.generation.prompts import Window
from reloom.store.loading import LoadedModel

_EXTRAS = "assets.extra"  # Where a SavedModel keeps files that its graph does not read.


def next_version(out: Path) -> Path:
    """Earlier versions stay, so that a server can switch to the new one without a gap, or go back."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give -out a new or empty folder.")
    versions = [entry for entry in out.iterdir() if not entry.name.startswith(".")] if out.exists() else []
    for entry in versions:
        if not entry.name.isdecimal() or not folder.read_record(entry / _EXTRAS, "savedmodel"):
            raise UserError(
                f"{out} holds {entry.name}, which is not an earlier savedmodel export. Choose another -out."
            )
    return out / str(max((int(entry.name) for entry in versions), default=0) + 1)


def export(loaded: LoadedModel, version: Path) -> float:
    load_tensorflow()  # Keeps it off the GPUs.
    graph, module = ServingGraph(loaded), tf.Module()
    module.weights = list(graph.weights.values())
    signatures = graph.signatures()
    with staged(version) as draft:
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.ResourceExhaustedError as error:  # TensorFlow's word for a full disk.
            raise folder.disk_full(draft) from error
        folder.write_files(draft / _EXTRAS, standalone_tokenizer(loaded.tokenizer))
        folder.write_record(draft / _EXTRAS, "savedmodel", loaded, **prompting_record(loaded))
        return _check(draft, loaded)


def _check(export: Path, loaded: LoadedModel) -> float:
    reloaded = tf.saved_model.load(str(export))
    probe, (prefix, suffix) = checking.probe(loaded), framing(loaded)
    ids, prompt = probe.context, probe.ids
    answer = reloaded.signatures["generate"](
        tokens=tf.constant([ids], tf.int32),
        lengths=tf.constant([len(ids)]),
        max_tokens=tf.constant([checking.new_tokens(loaded)]),
    )
    stopped = answer["finish_reason"].numpy()[0] == b"stop"
    window = Window(loaded, probe._replace(prefix=prefix, suffix=suffix))
    tokens = answer["tokens"].numpy()[0].tolist()
    checking.require_greedy(loaded, window.tokens, tokens[: window.room], stopped and len(tokens) < window.room)
    lengths = {"prompt_lengths": tf.constant([len(prompt)])} if loaded.model.has_encoder else {}
    logits = reloaded.signatures["logits"](tokens=tf.constant([prompt]), **lengths)["logits"]
    return checking.require_same_logits(np.asarray(logits)[0], checking.full_pass(loaded, prompt))
