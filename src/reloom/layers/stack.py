"""A stack of blocks: ordinary, with optional recomputation, or reversible."""

from collections.abc import Callable, Sequence

import jax
from jax import Array

from reloom.config.options import Recompute
from reloom.errors import UserError
from reloom.kernels.long_sequences import is_long
from reloom.kernels.target import as_one_unit
from reloom.layers.base import Context, Specs, Weights, prefixed, scope
from reloom.layers.block import Block, Branch, Cache, branch_specs
from reloom.layers.reversible import run_reversibly
from reloom.layers.scanning import (
    Loop,
    Streams,
    WithCache,
    loops_over,
    repeated_branches,
    scan_layers,
    scan_with_caches,
)
from reloom.layers.swap import Swap
from reloom.layers.weights import MATMUL
from reloom.parallel.gathering import has_shards, refetching, whole

_POLICIES = {
    "all": jax.checkpoint_policies.nothing_saveable,
    "disk": jax.checkpoint_policies.nothing_saveable,
    "keep_products": jax.checkpoint_policies.save_only_these_names(MATMUL),
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[MATMUL],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


def _recomputed(policy: str, function: Callable[..., Array], swap: Swap | None) -> Callable[..., Array]:
    if policy == "none":
        return function
    if policy == "disk" and swap:
        return swap.recomputed(function)
    recomputed = jax.checkpoint(function, policy=_POLICIES[policy])
    return lambda *arguments: as_one_unit(lambda: recomputed(*arguments))


class Stack:
    """Runs blocks over one residual stream, or over two if it is reversible."""

    def __init__(
        self, name: str, blocks: Sequence[Block], reversible: bool = False, recompute: Recompute | None = None
    ) -> None:
        self.blocks = tuple(blocks)
        self.reversible = reversible
        self.branches: dict[str, Branch] = {}
        for index, block in enumerate(blocks):
            self.branches |= prefixed(f"{name}.{index}", block.branches)
        if reversible and not all(branch.residual for branch in self.branches.values()):
            raise UserError(
                "LoU.wiring = 'published' has no identity path, so it cannot be reversed. "
                "Use LoU.wiring = 'residual', or Decoder.reversible = False."
            )
        self._recompute = None if reversible else recompute or Recompute()
        self.repeated = repeated_branches(name, blocks)

    @property
    def n_streams(self) -> int:
        return 2 if self.reversible else 1

    @property
    def n_swapped(self) -> int:
        """How many branches keep their input on disk."""
        return sum(self._policy(name) == "disk" for name in self.branches)

    def weight_specs(self, width: int) -> Specs:
        return branch_specs(self.branches, width)

    def walk(self, x: Array, update_of: Callable[[str, Branch, Array], Array]) -> Streams:
        """The wiring alone, under plain autodiff. Each branch reads the last stream and adds to the first."""
        return self._walk((x,) * self.n_streams, update_of, 0)

    def _walk(self, streams: Streams, update_of: Callable[[str, Branch, Array], Array], skip: int) -> Streams:
        for name, branch in list(self.branches.items())[skip:]:
            update = update_of(name, branch, streams[-1])
            streams = (*streams[1:], streams[0] + update if branch.residual else update)
        return streams

    def apply(self, weights: Weights, x: Array, context: Context) -> Streams:
        loops = loops_over(self.repeated, weights, context)
        if self.reversible and context.seed is not None and not self._can_keep(loops, weights, x, context):
            return run_reversibly(self.branches, self.repeated if loops else [], weights, x, context)
        return self._forward(loops, weights, x, context)

    def _can_keep(self, loops: list[Loop], weights: Weights, x: Array, context: Context) -> bool:
        """From shapes alone, not from free memory, so that a resumed run computes the same bits."""
        if len(self.branches) * x.nbytes >= context.activation_budget or is_long(x.shape[1]):
            return False
        kept = jax.eval_shape(lambda x: jax.vjp(lambda x: self._forward(loops, weights, x, context), x)[1], x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) <= context.activation_budget

    def _forward(self, loops: list[Loop], weights: Weights, x: Array, context: Context) -> Streams:
        def update_of(name: str, branch: Branch, x: Array) -> Array:
            own, policy = scope(weights, name), self._policy(name)
            if policy == "none" and has_shards(own):
                return refetching(whole, branch.update)(own, x, context.within(name))
            update = _recomputed(policy, lambda own, *rest: branch.update(whole(own), *rest), context.swap)
            return update(own, x, context.within(name))

        def recomputed_in_loop(name: str, update: Callable[..., Array]) -> Callable[..., Array] | None:
            policy = self._policy(name)
            if policy == "disk" and context.swap:
                return context.swap.recomputed(update)
            return None if policy == "none" else jax.checkpoint(update, policy=_POLICIES[policy], prevent_cse=False)

        streams = (x,) * self.n_streams
        for loop in loops:
            streams = scan_layers(loop, self.branches, weights, streams, context, recomputed_in_loop)
        return self._walk(streams, update_of, skip=sum(len(turns) for loop in loops for turns in loop))

    def _policy(self, name: str) -> str:
        if self._recompute is None:
            return "none"
        return self._recompute.mlp if name.endswith(".mlp") else self._recompute.mixer

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Streams, Cache]:
        return self._with_caches(
            weights, x, context, {}, lambda branch, own, x, _: branch.prefill(own, x, context, lengths, capacity)
        )

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Streams, Cache]:
        return self._with_caches(
            weights, x, context, cache, lambda branch, own, x, old: branch.decode(own, x, context, old)
        )

    def extend(
        self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array
    ) -> tuple[Streams, Cache]:
        return self._with_caches(
            weights, x, context, cache, lambda branch, own, x, old: branch.extend(own, x, context, old, lengths)
        )

    def _with_caches(
        self, weights: Weights, x: Array, context: Context, cache: Cache, run: WithCache
    ) -> tuple[Streams, Cache]:
        streams, caches = (x,) * self.n_streams, dict[str, Cache]()
        for loop in loops_over(self.repeated, weights, context):
            streams, written = scan_with_caches(loop, self.branches, weights, streams, cache, run)
            caches |= written

        def update_of(name: str, branch: Branch, x: Array) -> Array:
            update, caches[name] = run(branch, scope(weights, name), x, cache.get(name))
            return update

        return self._walk(streams, update_of, skip=len(caches)), caches
