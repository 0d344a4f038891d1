"""Untrained tiny models that are ready to generate. Tests share them, and so share what they compile."""

import functools

import jax
import numpy as np

from reloom.api.model import Model
from reloom.data.options import TokenizerOptions
from reloom.data.templates import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.store.bundle import write_bundle
from reloom.store.loading import LoadedModel
from tests.tiny import lively_weights, resolve_model_config, tiny_config


@functools.cache
def tokenizer():
    texts = [f"the weaver number {n} wove {n * 7} quick brown threads" for n in range(60)]
    return train_tokenizer(texts, TokenizerOptions(vocab_size=320))


@functools.cache
def _built(name, extra):
    model, config = resolve_model_config(tiny_config(name, extra), tokenizer().vocab_size)
    return model, config, jax.device_put(lively_weights(model))


def lively_model(name="gpt2", kind="pairs", extra=""):
    model, config, weights = _built(name, extra)
    return Model(LoadedModel(model, weights, plain_template(kind, tokenizer()), config, 0, name), name)


def save(model, folder):
    loaded = model.loaded
    write_bundle(folder, loaded.stored())
    return str(folder)


def full_pass_logprobs(loaded, ids):
    """[len(ids), vocabulary]: of the token after each."""
    row = np.pad(np.int32(ids), (0, loaded.model.max_len - len(ids)))
    return np.asarray(_logprobs(loaded.model, loaded.weights, row[None]))[0, : len(ids)]


@functools.partial(jax.jit, static_argnums=0)
def _logprobs(model, weights, tokens):
    return jax.nn.log_softmax(model.logits(weights, tokens))


def exactly(count):
    return {"min_tokens": count, "max_tokens": count}
