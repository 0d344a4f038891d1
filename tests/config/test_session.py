from concurrent.futures import ThreadPoolExecutor

import gin
import pytest

from reloom.config import session
from reloom.config.statements import parse
from reloom.errors import UserError
from reloom.layers import BlockOptions
from tests.tiny import resolve_model_config, tiny_config


def test_the_callers_own_bindings_neither_leak_in_nor_are_lost():
    gin.bind_parameter("block.norm", "rms")
    try:
        with session.in_force(config := parse("block.rotary = True", "test")):
            assert (BlockOptions().norm, BlockOptions().rotary) == ("layer", True)
            assert session.in_use(config).by_key()["block.rotary"] is True
        assert (BlockOptions().norm, BlockOptions().rotary) == ("rms", False)
    finally:
        gin.clear_config()


def test_a_constant_is_not_taken_for_a_macro_without_a_value():
    gin.constant("test_session.EPSILON", 0.25)
    with session.in_force(parse("block.norm_eps = %EPSILON", "test")):
        assert BlockOptions().norm_eps == 0.25
    with pytest.raises(UserError, match="has no value"), session.in_force(parse("block.norm_eps = %OTHER", "test")):
        pass


def test_threads_do_not_swap_settings():
    def activation_of(activation):
        model, _ = resolve_model_config(tiny_config("gpt2", f"block.activation = {activation!r}"), 50)
        return {dict(block.branches)["mlp"].options.activation for block in model.config.blocks}

    wanted = ["relu", "gelu", "squared_relu"] * 20
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(activation_of, wanted)) == [{activation} for activation in wanted]
