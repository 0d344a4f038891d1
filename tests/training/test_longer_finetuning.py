import dataclasses

from reloom.config.layering import load_config
from reloom.training.finetuning import with_model_of
from reloom.training.plan import make_plan


def test_a_model_with_no_position_table_is_fine_tuned_on_longer_sequences_with_its_buckets():
    source = make_plan(load_config("reformer", ["data.max_length = 64"]), 300)
    config = with_model_of(load_config("finetune", ["data.max_length = 256"]), source.config_text, trusted=True)
    assert make_plan(config, 300).model.config == dataclasses.replace(source.model.config, max_len=256)
