import dataclasses
from concurrent.futures import ThreadPoolExecutor

import reloom
from reloom.store.bundle import read_bundle, write_bundle
from tests.formats.samples import tiny_bundle

ACTIVATIONS = ["relu", "gelu", "squared_relu"]


def test_loads_from_several_threads_each_give_their_own_model(tmp_path):
    """The models differ in no shape, and have no model.json, so only gin can tell them apart."""
    for name in ACTIVATIONS:
        bundle = tiny_bundle(tmp_path / name, extra=f"sizes.n_layers = 1\nblock.activation = {name!r}\n")
        write_bundle(bundle, dataclasses.replace(read_bundle(bundle), model_config=None))

    def activation_of(name):
        return dict(reloom.load(tmp_path / name).loaded.model.config.blocks[0].branches)["mlp"].options.activation

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(activation_of, ACTIVATIONS * 20)) == ACTIVATIONS * 20
