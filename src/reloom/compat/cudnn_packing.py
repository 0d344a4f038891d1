"""cuDNN's attention over packed examples, which `jax.nn.dot_product_attention` does not offer."""

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention


def packed_attention(q: Array, k: Array, v: Array, lengths: Array, starts: Array) -> Array:
    """Causal. q, k, v [batch, time, heads, d]; lengths [batch, most] and starts [batch, most + 1] end in -1s."""
    # JAX 0.10 finds the keys' examples with the queries' stride, so it reads the wrong keys if they have fewer heads.
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return dot_product_attention(
        q, k, v, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=starts, kv_offsets=starts,
        scale=1.0, mask_type=MaskType.PADDING_CAUSAL,
    )  # fmt: skip
