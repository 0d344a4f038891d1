import pytest

from reloom.data.options import TokenizerOptions
from reloom.data.templates import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.store.bundle import write_bundle
from reloom.store.stored import StoredWeights
from tests.tiny import lively_weights, tiny_config


@pytest.fixture(scope="session")
def random_bundle(tmp_path_factory):
    """Its random weights write stray bytes and halves of characters, which a stream must survive."""
    from tests.tiny import resolve_model_config

    texts = [f"the weaver number {n} wove {n * 7} quick brown threads" for n in range(60)]
    tokenizer = train_tokenizer(texts, TokenizerOptions(vocab_size=320))
    model, config = resolve_model_config(tiny_config("gpt2", "sizes.n_layers = 1\n"), tokenizer.vocab_size)
    folder = tmp_path_factory.mktemp("serving") / "tiny"
    write_bundle(
        folder, StoredWeights(lively_weights(model), plain_template("pairs", tokenizer), config, 7, model.config)
    )
    return str(folder)
