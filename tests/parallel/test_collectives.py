import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from reloom.parallel.collectives import Collective, bytes_by_kind, collectives
from reloom.parallel.sharding import make_mesh

TPU_PROGRAM = """HloModule step, is_scheduled=true

%first (p: bf16[2,128]) -> bf16[16,128] {
  %p = bf16[2,128]{1,0:T(2,128)(2,1)} parameter(0)
  ROOT %g = bf16[16,128]{1,0:T(8,128)(2,1)} all-gather(%p), dimensions={0}, frontend_attributes={chain_id="0"}
}

%last (q: bf16[2,128]) -> bf16[16,128] {
  %q = bf16[2,128]{1,0:T(2,128)(2,1)} parameter(0)
  ROOT %h = bf16[16,128]{1,0:T(8,128)(2,1)} all-gather(%q), dimensions={0}, frontend_attributes={chain_id="0"}
}

%body (x: bf16[2,128]) -> bf16[2,128] {
  %x = bf16[2,128]{1,0} parameter(0)
  %a = bf16[16,128]{1,0} fusion(%x), kind=kCustom, calls=%first
  %b = bf16[16,128]{1,0} fusion(%x), kind=kCustom, calls=%last
  %s = (bf16[2,128]{1,0}, bf16[2,128]{1,0}, u32[]{:S(2)}) collective-permute-start(%x), channel_id=2
  ROOT %d = bf16[2,128]{1,0} collective-permute-done(%s)
}

%more (i: s32[]) -> pred[] {
  %n = s32[]{:T(128)} constant(7)
  %i = s32[]{:T(128)} parameter(0)
  ROOT %less = pred[]{:T(512)} compare(%i, %n), direction=LT
}

ENTRY %main (w: bf16[2,128]) -> bf16[2,128] {
  %w = bf16[2,128]{1,0} parameter(0)
  ROOT %loop = bf16[2,128]{1,0} while(%w), condition=%more, body=%body
}
"""


def test_collectives_are_counted_once_for_each_trip_of_nested_loops():
    def on_device(x):
        def inner(x, _):
            return jax.lax.psum_scatter(jnp.sin(jax.lax.all_gather(x, "data", tiled=True)), "data", tiled=True), None

        x = jax.lax.scan(lambda x, _: jax.lax.scan(inner, x, length=3), x, length=5)[0]
        return jax.lax.psum(x, "data")

    program = jax.shard_map(on_device, mesh=make_mesh(), in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
    found = collectives(jax.jit(program).lower(jnp.ones((8, 16))).compile().as_text())
    assert bytes_by_kind(found) == {"all-gather": 15 * 512, "reduce-scatter": 15 * 512, "all-reduce": 128}
    assert {one.kind for one in found if not one.in_loop} == {"all-reduce"}


def test_a_tpus_asynchronous_collectives_count_once_and_its_loops_by_their_condition():
    assert collectives(TPU_PROGRAM) == [
        Collective("all-gather", "bf16[16,128]", 4096, 7, True),
        Collective("collective-permute", "bf16[2,128]", 512, 7, True),
    ]
