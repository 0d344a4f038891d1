"""Splash runs in Pallas's interpreter. cuDNN cannot run here: XLA's implementation of the same call stands in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from reloom.kernels import cudnn_attention, splash_attention
from reloom.kernels.attention import FUSED_KERNELS, attention
from reloom.kernels.target import traced_for
from reloom.parallel.sharding import BATCH_AXES, make_mesh
from tests.reference import kernels as naive
from tests.reference.kernels import assert_same_value_and_gradient, normal

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def packed(length, heads=4, kv_heads=2, window=None):
    """q, k and v; the ranges; and the naive twin."""
    positions = naive.packed_positions([length], [5, 1, length - 46, 40])
    places = np.broadcast_to(np.arange(length, dtype=np.int32), positions.shape)
    qkv = [0.5 * normal(2, count, length, 8, seed=seed) for seed, count in enumerate((heads, kv_heads, kv_heads))]

    def twin(q, *kv):
        k, v = (jnp.repeat(x, heads // kv_heads, axis=1) for x in kv)
        return naive.counted_attention(q, k, v, naive.causal_counts(positions, window))

    return qkv, (places - positions, places), twin


@pytest.fixture
def splash(monkeypatch):
    monkeypatch.setitem(FUSED_KERNELS, "cpu", splash_attention)
    monkeypatch.setattr(splash_attention, "_works", lambda *form: True)


@pytest.fixture
def cudnn_calls(monkeypatch):
    call, calls = jax.nn.dot_product_attention, []

    def through_xla(q, k, v, *, implementation, **options):
        calls.append((implementation, options["is_causal"], options["mask"].shape[2:] if "mask" in options else None))
        return call(q, k, v, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", through_xla)
    monkeypatch.setattr(cudnn_attention, "_works", functools.cache(cudnn_attention._works.__wrapped__))
    return calls


def uses_splash(function, *arguments):
    return "pallas_call" in str(jax.make_jaxpr(function)(*arguments))


@pytest.mark.parametrize(
    ("length", "window"),
    [(400, 37), exhaustive(530, None), exhaustive(128, 1), exhaustive(384, 129), exhaustive(200, 999)],
)
def test_splash_with_packing_windows_and_grouped_queries(splash, length, window):
    qkv, ranges, twin = packed(length, window=window)

    def fused(*qkv):
        return attention(*qkv, *ranges, causal=True, window=window)

    assert uses_splash(fused, *qkv)
    assert_same_value_and_gradient(fused, twin, *qkv)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "is_nested"), [(4, 1, True), exhaustive(4, 2, False), exhaustive(3, 1, False)]
)
def test_splash_on_a_mesh(splash, heads, kv_heads, is_nested):
    qkv, ranges, twin = packed(128, heads, kv_heads)
    fused, rows = functools.partial(attention, causal=True), PartitionSpec(BATCH_AXES)
    if is_nested:
        fused = jax.shard_map(fused, in_specs=rows, out_specs=rows, axis_names=set(BATCH_AXES), check_vma=False)
    mesh = make_mesh(fsdp=2, tensor=2)
    qkv = jax.device_put(qkv, jax.NamedSharding(mesh, rows))
    on_mesh = traced_for(mesh, lambda *qkv: fused(*qkv, *ranges))
    assert uses_splash(on_mesh, *qkv)
    assert_same_value_and_gradient(on_mesh, twin, *qkv)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"kernel": "portable"}, False),
        ({"causal": False}, False),
        ({"rate": 0.1}, True),  # Outside training nothing is dropped.
        ({"rate": 0.1, "seed": np.uint32(1)}, False),
        ({"rate": 0.1, "seed": np.uint32(1), "kernel": "fused"}, True),
    ],
)
def test_the_switch_and_dropout_choose_the_kernel(splash, options, is_fused):
    qkv, ranges, _ = packed(128)
    assert uses_splash(lambda *qkv: attention(*qkv, *ranges, **{"causal": True} | options), *qkv) == is_fused


def test_fused_dropout_drops_whole_keys_and_scales_up_the_rest(splash):
    (q, k, _), ranges, twin = packed(128, heads=2)
    q, k = (np.pad(x, [(0, 0)] * 3 + [(0, 120)]) for x in (q, k))
    v = np.broadcast_to(np.eye(128, dtype=np.float32), k.shape)  # The outputs are then the weights.
    dropped = jax.jit(lambda: attention(q, k, v, *ranges, jnp.uint32(7), causal=True, rate=0.25, kernel="fused"))()
    kept = np.diagonal(dropped, axis1=2, axis2=3) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.06) and (kept[:, 0] != kept[:, 1]).any()
    naive.assert_trees_close(dropped, jax.jit(twin)(q, k, v) * kept[:, :, None] / 0.75)


@pytest.mark.parametrize(
    ("length", "window", "call"),
    [(70, 9, (True, (128, 128))), (270, 64, (False, (64, 128)))],
)
def test_the_cudnn_call_skips_what_it_can_and_masks_the_rest(cudnn_calls, length, window, call):
    qkv, ranges, twin = packed(length, window=window)
    assert_same_value_and_gradient(
        lambda *qkv: cudnn_attention.fused_attention(*qkv, *ranges, causal=True, window=window), twin, *qkv
    )
    assert cudnn_calls == [("cudnn", *call)]


def as_jax_documents_packing(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type):
    """A token outside every example gets NaN, as cuDNN would leave its output unwritten."""
    assert mask_type.name == "PADDING_CAUSAL" and k.shape == q.shape and q_offsets.shape[1] == q_seqlen.shape[1] + 1
    places = jnp.arange(q.shape[1])

    def members(lengths, offsets):
        start = offsets[:, :-1, None]
        return (start >= 0) & (places >= start) & (places < start + lengths[..., None])

    together = jnp.einsum("beq,bek->bqk", members(q_seqlen, q_offsets), members(kv_seqlen, kv_offsets))
    scores = jnp.where(jnp.tril(together)[:, None], scale * jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def test_each_batch_takes_the_fastest_form_of_cudnn_that_keeps_its_examples_apart(cudnn_calls, monkeypatch):
    def marked(form, number):
        return lambda *arrays, **options: form(*arrays, **options) + number

    monkeypatch.setattr("reloom.compat.cudnn_packing.dot_product_attention", as_jax_documents_packing)
    monkeypatch.setattr(cudnn_attention, "_works", lambda *form: True)
    monkeypatch.setattr(cudnn_attention, "_MOST_EXAMPLES", 3)
    for number, form in enumerate(("_causal", "_packed", "_masked")):
        monkeypatch.setattr(cudnn_attention, form, marked(getattr(cudnn_attention, form), number))
    qkv, (_, places), _ = packed(70)

    @jax.jit
    def both(positions):
        def fused(*qkv):
            return cudnn_attention.fused_attention(*qkv, places - positions, places, causal=True, window=70)

        def twin(*qkv):
            return attention(*qkv, places - positions, places, causal=True, kernel="portable")

        return [(out, pull(qkv[0])) for out, pull in (jax.vjp(function, *qkv) for function in (fused, twin))]

    padded = [60] + [1] * 10
    for number, row in [(0, padded), (1, [1, 5, 1, 1, 60, 1, 1]), (1, [68, 2]), (2, [20, 20, 20, 10])]:
        (out, grads), expected = both(naive.packed_positions([70], row))
        naive.assert_trees_close((out - number, grads), expected)
    assert set(cudnn_calls) == {("cudnn", True, None), ("cudnn", True, (128, 128))}


@pytest.mark.exhaustive
def test_every_form_of_cudnn_passes_its_trial(cudnn_calls, monkeypatch, capsys):
    monkeypatch.setattr("reloom.compat.cudnn_packing.dot_product_attention", as_jax_documents_packing)
    assert all(cudnn_attention._works(form, 8, 2) for form in ("causal", "packed", "masked", "two-way"))
    assert "Using cuDNN's packed attention." in capsys.readouterr().err


def test_cudnn_masks_no_more_than_8192_keys_and_goes_without_the_forms_that_fail(cudnn_calls, monkeypatch):
    monkeypatch.setattr(cudnn_attention, "_works", lambda form, *heads: form != "packed")
    q, first = jax.ShapeDtypeStruct((1, 2, 8256, 8), jnp.bfloat16), jax.ShapeDtypeStruct((1, 8256), jnp.int32)
    assert cudnn_attention.applies(q, q, True, None) and not cudnn_attention.applies(q, q, False, None)
    out = jax.eval_shape(functools.partial(cudnn_attention.fused_attention, causal=True), q, q, q, first, first)
    assert out == q and cudnn_calls == [("cudnn", True, None)]


def test_the_cudnn_call_for_a_range_that_looks_ahead(cudnn_calls):
    qkv, (first, places), _ = packed(70, kv_heads=4)
    counts = (places[:, None] >= first[..., None]) & (places[:, None] <= first[..., None] + 4)
    assert_same_value_and_gradient(
        lambda *qkv: cudnn_attention.fused_attention(*qkv, first, first + 4, causal=False),
        lambda *qkv: naive.counted_attention(*qkv, counts[:, None]),
        *qkv,
    )


def test_cudnn_is_tried_apart_from_the_step_and_then_gets_each_devices_part(cudnn_calls, monkeypatch):
    monkeypatch.setitem(FUSED_KERNELS, "cpu", cudnn_attention)
    qkv, ranges, _ = packed(512, window=100)
    fused = traced_for(make_mesh(2, 2), lambda *qkv: attention(*qkv, *ranges, causal=True, window=100))
    program = jax.make_jaxpr(fused)(*(x.astype(jnp.bfloat16) for x in qkv))
    assert cudnn_calls == [("cudnn", False, (64, 128)), ("cudnn", False, (128, 256))]
    assert "bf16[1,2,512,8]" in str(program)


def test_without_cudnn_the_portable_kernel_serves_with_a_warning(capsys):
    q = jax.ShapeDtypeStruct((1, 2, 64, 8), jnp.bfloat16)
    assert not cudnn_attention.applies(q, q, causal=True, window=None)
    assert "cuDNN's masked attention is unavailable" in capsys.readouterr().err


def too_old(*arrays, **options):
    raise RuntimeError("Pallas TPU requires a libtpu version that's at most a month old.\nFound another")


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (too_old, "a month old. Found another); using the portable kernel."),
        exhaustive(lambda q, *rest, **options: q, "splash attention differs from the portable kernel"),
        exhaustive(splash_attention.fused_attention, "Using splash attention."),
    ],
)
def test_splash_is_tried_once_and_the_run_says_which_kernel_serves(kernel, said, monkeypatch, capsys):
    monkeypatch.setitem(FUSED_KERNELS, "cpu", splash_attention)
    monkeypatch.setattr(splash_attention, "fused_attention", kernel)
    monkeypatch.setattr(splash_attention, "_works", functools.cache(splash_attention._works.__wrapped__))
    qkv, ranges, _ = packed(128)
    for _ in range(2):
        assert uses_splash(lambda *qkv: attention(*qkv, *ranges, causal=True), *qkv) == said.startswith("Using")
    assert capsys.readouterr().err.count(said) == 1
