"""Attention through cuDNN's fused kernel, on GPUs where it applies.

It has three forms. The causal one takes rows of one example each, and the packed one, from Hopper on, rows of several.
The masked one takes anything, but reads 2 bytes for each pair of tokens, and JAX 0.10 computes the mask's gradient too.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import trial
from reloom.kernels.chunks import pad_axis, rounded_up
from reloom.kernels.portable_attention import full_attention

_MULTIPLE = 64
_MOST_MASKED_KEYS = 8192
_MOST_EXAMPLES = 64  # In a row of the packed form, which keeps 4 bytes for each of them, for each token and head.


def applies(q: Array, k: Array, causal: bool, window: int | None) -> bool:
    _, heads, length, depth = q.shape
    if q.dtype != jnp.bfloat16 or length != k.shape[2] or depth > 256 or depth % 8:
        return False
    may_go_unmasked = _sees_whole_examples(length, causal, window) and _works("causal", depth, heads // k.shape[1])
    return may_go_unmasked or _can_mask(q, k, causal, window)


def fused_attention(
    q: Array, k: Array, v: Array, first: Array, last: Array, *, causal: bool = False, window: int | None = None
) -> Array:
    """As `attention`, on one device. Each batch takes the fastest form that its rows allow."""
    _, heads, length, depth = q.shape
    if not _sees_whole_examples(length, causal, window):
        return _masked(q, k, v, first, last, causal=causal, window=window)
    limits = {"causal": (_causal, 1), "packed": (_packed, _MOST_EXAMPLES)}
    forms = {most: form for name, (form, most) in limits.items() if _works(name, depth, heads // k.shape[1])}
    general = _masked if _can_mask(q, k, causal, None) else full_attention

    def otherwise(*arrays: Array) -> Array:
        return general(*arrays, causal=True).astype(q.dtype)

    if not forms:
        return otherwise(q, k, v, first, last)
    examples = _starts(first, last).sum(1).max()
    # Unless it is recomputed, every layer keeps room for a mask, whichever form runs.
    branches = [*forms.values(), jax.checkpoint(otherwise, prevent_cse=False)]
    return jax.lax.switch(jnp.sum(examples > jnp.array(list(forms))), branches, q, k, v, first, last)


def _sees_whole_examples(length: int, causal: bool, window: int | None) -> bool:
    return causal and (window or length) >= length


def _can_mask(q: Array, k: Array, causal: bool, window: int | None) -> bool:
    _, heads, length, depth = q.shape
    chunk = _chunk(length, window)
    form = "chunked" if chunk else "masked" if causal else "two-way"
    return (2 * chunk or length) <= _MOST_MASKED_KEYS and _works(form, depth, heads // k.shape[1])


def _starts(first: Array, last: Array) -> Array:
    """Where examples start. Each token of padding is one, so those of one token go with the example before them."""
    begins = first == last
    return (begins & ~jnp.roll(begins, -1, axis=1)) | (last == 0)


def _by_time(heads: Array) -> Array:
    return pad_axis(heads.swapaxes(1, 2), 1, rounded_up(heads.shape[2], _MULTIPLE))


def _by_head(out: Array, v: Array, first: Array, last: Array) -> Array:
    """An example's first token sees only itself, which mends the outputs of those that `_starts` passed over."""
    own = jnp.repeat(v, out.shape[2] // v.shape[1], axis=1)
    return jnp.where((first == last)[:, None, :, None], own, out[:, : v.shape[2]].swapaxes(1, 2))


def _causal(q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    out = jax.nn.dot_product_attention(*map(_by_time, (q, k, v)), scale=1.0, is_causal=True, implementation="cudnn")
    return _by_head(out, v, first, last)


def _packed(q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    from reloom.compat.cudnn_packing import packed_attention  # If JAX moves it, only this form is lost.

    end = rounded_up(q.shape[2], _MULTIPLE)
    starts = jax.vmap(lambda row: jnp.flatnonzero(row, size=_MOST_EXAMPLES + 1, fill_value=end))(_starts(first, last))
    lengths, starts = jnp.where(starts[:, :-1] < end, jnp.diff(starts), -1), jnp.where(starts < end, starts, -1)
    return _by_head(packed_attention(_by_time(q), _by_time(k), _by_time(v), lengths, starts), v, first, last)


def _masked(
    q: Array, k: Array, v: Array, first: Array, last: Array, *, causal: bool, window: int | None = None
) -> Array:
    batch, _, length, _ = q.shape
    if window:  # Before release 9.10.2, cuDNN refuses a window of its own beside a mask.
        first = jnp.maximum(first, last - window + 1)
    chunk = _chunk(length, window)
    size = chunk or rounded_up(length, _MULTIPLE)

    def in_chunks(x: Array) -> Array:
        return pad_axis(x, 1, rounded_up(length, size)).reshape(batch, -1, size, *x.shape[2:])

    q, k, v = (in_chunks(x.swapaxes(1, 2)) for x in (q, k, v))
    if chunk:  # Each chunk reads the one before it and itself. The first chunk's ranges never reach back.
        origin = (jnp.arange(length) // chunk - 1) * chunk
        first, last = jnp.maximum(first, 0) - origin, last - origin
        k, v = (jnp.concatenate([jnp.roll(x, 1, axis=1), x], axis=2) for x in (k, v))
    q, k, v, first, last = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v, in_chunks(first), in_chunks(last)))
    keys = jnp.arange(k.shape[1])
    visible = (keys >= first[:, None, :, None]) & (keys <= last[:, None, :, None])
    # The mask is causal already, but only `is_causal` makes the kernel skip the blocks beyond the diagonal.
    out = jax.nn.dot_product_attention(
        q, k, v, mask=visible, scale=1.0, is_causal=causal and not chunk, implementation="cudnn"
    )
    return out.reshape(batch, -1, *out.shape[2:])[:, :length].swapaxes(1, 2)


def _chunk(length: int, window: int | None) -> int:
    """How many queries of local attention go together, or 0 where the whole sequence is no more work."""
    chunk = rounded_up(window or length, _MULTIPLE)
    return chunk if 4 * chunk <= length else 0


@functools.cache
def _works(form: str, depth: int, group: int) -> bool:
    name, heads = f"cuDNN's {form} attention", (jnp.bfloat16, depth, group)
    if form == "causal":
        return trial.passes(name, _causal, *heads, example=trial.LENGTH, instead="a slower kernel")
    if form == "packed":
        return trial.passes(name, _packed, *heads, instead="a slower kernel for rows of several examples")
    window = _MULTIPLE if form == "chunked" else None
    return trial.passes(name, functools.partial(_masked, causal=form != "two-way", window=window), *heads, window)
