"""A TensorFlow SavedModel, as the next numbered version in a folder that TensorFlow Serving can watch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import Array
from jax.experimental import jax2tf

from reloom.atomic import staged
from reloom.environment import load_tensorflow
from reloom.formats import checking, folder, stablehlo
from reloom.formats.checking import banned_ids
from reloom.formats.stablehlo import framing, prompting_record
from reloom.formats.vocabulary import standalone_tokenizer
from reloom.generation.prompts import Window, WindowRules
from reloom.generation.sampling import SamplingParams, choose, is_among
from reloom.layers.base import Weights
from reloom.store.loading import LoadedModel

Tensor = Any
_SETTINGS = {"temperature": tf.float32, "top_k": tf.int32, "top_p": tf.float32, "seed": tf.int64}
_SMALLEST_SETTING = 1e-12


def export(loaded: LoadedModel, version: Path) -> float:
    load_tensorflow()  # Keeps it off the GPUs.
    graph, module = _ServingGraph(loaded), tf.Module()
    module.weights = list(graph.weights.values())
    with stablehlo.without_source_paths():
        signatures = graph.signatures()
    with staged(version) as draft:
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.ResourceExhaustedError as error:  # TensorFlow's word for a full disk.
            raise folder.disk_full(draft) from error
        folder.write_files(draft / folder.EXTRAS, standalone_tokenizer(loaded.tokenizer))
        folder.write_record(draft / folder.EXTRAS, "savedmodel", loaded, **prompting_record(loaded))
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


def _fill_window(
    loaded: LoadedModel,
    weights: Weights,
    sequence: Array,
    length: Array,
    budget: Array,
    written: Array,
    *settings: Array,
) -> tuple[Array, Array]:
    """Up to `budget` tokens after the first `length` of `sequence`, and their count. An end token is the last."""
    model, ends, widths = loaded.model, loaded.template.end_ids, stablehlo.widths(loaded.model)
    banned = np.isin(np.arange(model.vocab_size), banned_ids(loaded.template))
    temperature, top_k, top_p, key = (setting[None] for setting in settings)
    unseen = jnp.zeros((1, model.vocab_size), bool)

    def pick(logits: Array, count: Array) -> Array:
        params = SamplingParams(
            temperature, top_k, top_p, jnp.ones(1), jnp.zeros(1, int), key, (written + count)[None], unseen
        )
        return choose(logits, params, jnp.asarray(banned), ends)

    def read(width: int) -> Any:
        return stablehlo.prefill(model, weights, sequence[None, :width], length[None])

    def one_more(state: Any) -> Any:
        tokens, count, cache = state
        logits, cache = stablehlo.decode(model, weights, cache, tokens[count - 1][None], (length + count - 1)[None])
        return tokens.at[count].set(pick(logits, count)[0]), count + 1, cache

    narrowest = jnp.sum(length > jnp.array(widths))
    logits, cache = jax.lax.switch(narrowest, [functools.partial(read, width) for width in widths])
    first = jnp.zeros_like(sequence).at[0].set(pick(logits, jnp.int32(0))[0]), jnp.int32(1), cache
    return jax.lax.while_loop(lambda s: (s[1] < budget) & ~is_among(s[0][s[1] - 1], ends), one_more, first)[:2]


class _ServingGraph:
    """JAX computes within one window; TensorFlow frames, slides and batches."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, self._window = loaded, WindowRules.of(loaded)
        self._special = loaded.tokenizer.special
        self._pieces = [loaded.tokenizer.token_bytes(token) for token in range(loaded.model.vocab_size)]
        # Variables, because a graph's constants are limited to 2 GB.
        self.weights = {name: tf.Variable(np.asarray(w), trainable=False) for name, w in loaded.weights.items()}
        self._fill_window = self._convert(functools.partial(_fill_window, loaded))
        self._sequence_logits = self._convert(
            lambda weights, sequence, length: loaded.model.logits(weights, sequence[None], length)[0]
        )

    def signatures(self) -> dict[str, Any]:
        """Every input has the batch as its first axis, as TensorFlow Serving's batching needs."""

        def traced(function: Callable[..., Any], **vectors: Any) -> Any:
            specs = [tf.TensorSpec([None], dtype, name) for name, dtype in vectors.items()]
            sequences = tf.TensorSpec([None, None], tf.int32, "tokens")
            return tf.function(function, autograph=False).get_concrete_function(sequences, *specs)

        sample = tf.function(self._sample, autograph=False)

        def greedy(tokens: Tensor, lengths: Tensor, max_tokens: Tensor) -> dict[str, Tensor]:
            zeros = [tf.zeros_like(lengths, dtype) for dtype in _SETTINGS.values()]
            return sample(tokens, lengths, max_tokens, *zeros)

        counts = {"lengths": tf.int32, "max_tokens": tf.int32}
        generate = traced(greedy, **counts)
        return {
            "serving_default": generate,
            "generate": generate,
            "sample": traced(lambda *inputs: sample(*inputs), **counts, **_SETTINGS),
            "logits": traced(self._logits, **({"prompt_lengths": tf.int32} if self._loaded.model.has_encoder else {})),
        }

    def _convert(self, function: Callable[..., Any]) -> Callable[..., Any]:
        converted = jax2tf.convert(function, with_gradient=False, native_serialization_platforms=stablehlo.PLATFORMS)
        return tf.function(lambda *inputs: converted(self.weights, *inputs), autograph=False, jit_compile=True)

    def _padded(self, sequence: Tensor, width: int) -> Tensor:
        return tf.ensure_shape(
            tf.pad(sequence, [[0, width - tf.size(sequence)]], constant_values=self._special.pad), [width]
        )

    def _require_known(self, tokens: Tensor) -> None:
        vocab_size = self._loaded.model.vocab_size
        _require((tokens >= 0) & (tokens < vocab_size), f"tokens must be from 0 to {vocab_size - 1}")

    def _logits(self, tokens: Tensor, prompt_lengths: Tensor = None) -> dict[str, Tensor]:
        length, widths = tf.shape(tokens)[1], stablehlo.widths(self._loaded.model)
        self._require_known(tokens)
        _require(length <= self._window.size, f"sequences must have at most {self._window.size} tokens")

        def of_sequence(inputs: tuple[Tensor, Tensor]) -> Tensor:
            def at(width: int) -> Tensor:
                return self._sequence_logits(self._padded(inputs[0], width), inputs[1][None])[:length]

            narrowest = tf.reduce_sum(tf.cast(length > tf.constant(widths), tf.int32))
            return tf.switch_case(narrowest, [functools.partial(at, width) for width in widths])

        prompt_lengths = tf.ones(tf.shape(tokens)[:1], tf.int32) if prompt_lengths is None else prompt_lengths
        sequence = tf.TensorSpec([None, self._loaded.model.vocab_size], tf.float32)
        return {"logits": tf.map_fn(of_sequence, (tokens, prompt_lengths), fn_output_signature=sequence)}

    def _sample(self, tokens: Tensor, lengths: Tensor, max_tokens: Tensor, *settings: Tensor) -> dict[str, Tensor]:
        temperature, top_k, top_p, seed = settings
        self._require_known(tokens)
        _require((lengths >= 0) & (lengths <= tf.shape(tokens)[1]), "lengths must lie within the sequences of tokens")
        _require(max_tokens >= 1, "max_tokens must be 1 or more")
        _require((temperature >= 0) & (top_k >= 0) & (seed >= 0), "temperature, top_k and seed must be 0 or more")
        _require((temperature == 0) | ((top_p > 0) & (top_p <= 1)), "top_p must be above 0 and at most 1")
        bounded = tf.sign(temperature) * tf.clip_by_value(temperature, _SMALLEST_SETTING, 1 / _SMALLEST_SETTING)
        keys = tf.cast(tf.stack([seed // 2**32, seed % 2**32], axis=1), tf.uint32)
        outputs = (tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0), tf.bool, tf.string)
        inputs = (tokens, lengths, max_tokens, bounded, top_k, top_p, keys)
        new, stopped, text = tf.map_fn(lambda sequence: self._complete(*sequence), inputs, fn_output_signature=outputs)
        return {
            "tokens": new.to_tensor(self._special.pad),
            "lengths": tf.cast(new.row_lengths(), tf.int32),
            "text": text,
            "finish_reason": tf.where(stopped, "stop", "length"),
        }

    def _complete(self, sequence: Tensor, length: Tensor, max_tokens: Tensor, *settings: Tensor) -> tuple[Tensor, ...]:
        window, ends = self._window, _ids(list(self._loaded.template.end_ids))
        prefix, suffix = map(_ids, framing(self._loaded))

        def slide(context: Tensor, written: Tensor) -> tuple[Tensor, ...]:
            context, written = self._slide(context, written)
            return tf.concat([_ids(window.prefix), context, _ids(window.suffix)], 0), context, written

        def one_window(prompt: Tensor, context: Tensor, written: Tensor, new: Tensor, _: Tensor) -> tuple[Tensor, ...]:
            prompt = tf.cond(tf.size(prompt) > 0, lambda: prompt, lambda: _ids([self._special.start]))
            seen = tf.concat([prompt, written], 0)
            room = tf.minimum(window.size + 1 - tf.size(seen), window.longest_response - tf.size(written))
            counts = tf.size(seen), tf.minimum(room, max_tokens - tf.size(new)), tf.size(new)
            tokens, count = self._fill_window(self._padded(seen, window.size), *counts, *settings)
            stopped = tf.reduce_any(tokens[count - 1] == ends)
            tokens = tokens[: count - tf.cast(stopped, tf.int32)]
            return *slide(context, tf.concat([written, tokens], 0)), tf.concat([new, tokens], 0), stopped

        context, nothing = sequence[:length], _ids([])
        whole = tf.concat([prefix, context, suffix], 0)
        is_cut = tf.size(whole) > len(window.prefix) + window.longest_prompt + len(window.suffix)
        first = tf.cond(is_cut, lambda: slide(context, nothing), lambda: (whole, context, nothing))
        *_, new, stopped = tf.while_loop(
            lambda prompt, context, written, new, stopped: ~stopped & (tf.size(new) < max_tokens),
            one_window,
            (*first, nothing, tf.constant(False)),
            shape_invariants=(*[tf.TensorShape([None])] * 4, tf.TensorShape([])),
        )
        return new, stopped, self._text(new, begins_a_text=(length == 0) | (self._loaded.kind == "pairs"))

    def _slide(self, context: Tensor, written: Tensor) -> tuple[Tensor, Tensor]:
        joined = tf.concat([context, written], 0)
        tail = joined[tf.maximum(tf.size(joined) - self._window.kept, 0) :]
        cut = tf.maximum(tf.size(tail) - tf.size(written), 0) if self._window.keeps_response else tf.size(tail)
        return tail[:cut], tail[cut:]

    def _text(self, tokens: Tensor, begins_a_text: Tensor) -> Tensor:
        joined = tf.strings.reduce_join(tf.gather(tf.constant(self._pieces), tokens))
        text = tf.strings.unicode_transcode(joined, "UTF-8", "UTF-8", errors="replace")
        if self._loaded.tokenizer.adds_space:
            return tf.where(begins_a_text, tf.strings.regex_replace(text, "^ ", "", replace_global=False), text)
        return text


def _ids(values: list[int]) -> Tensor:
    return tf.constant(values, tf.int32)


def _require(holds: Tensor, message: str) -> None:
    """XLA would clamp a bad index and answer anyway."""
    tf.debugging.Assert(tf.reduce_all(holds), [message])
