"""Windows longer than a model was trained with, and prompts that are read in pieces."""

import dataclasses
import json
import logging

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.errors import UserError
from reloom.generation import generator
from reloom.generation.generator import Generator
from reloom.generation.programs import Programs
from reloom.store.loading import with_max_length
from tests.generation.models import exactly, full_pass_logprobs, lively_model, save

PROSE = "".join(f"the weaver number {n} wove {n * 7} quick brown threads\n" for n in range(14))


def recall_model(kind="text"):
    return lively_model("recall", kind)


def test_a_long_prompt_read_in_pieces_gives_what_the_full_pass_does(monkeypatch, caplog):
    for module in ("engine", "programs"):
        monkeypatch.setattr(f"reloom.generation.{module}.LONGEST_READ_AT_ONCE", 64)
    monkeypatch.setattr("reloom.data.notes._QUIET_SECONDS", 0)
    monkeypatch.setattr("reloom.data.notes.logger.filters", [])  # An earlier command's progress bar.
    monkeypatch.setattr(Programs, "prefill", None)
    loaded = with_max_length(recall_model().loaded, 256)
    ids = [loaded.tokenizer.special.start, *loaded.tokenizer.encode(PROSE)]
    assert 128 < len(ids) < 250
    with caplog.at_level(logging.DEBUG, "reloom.data.notes"):
        done = Generator(loaded).generate(PROSE, temperature=0, logprobs=0, **exactly(5))
    full = full_pass_logprobs(loaded, ids + done.tokens)
    expected = full[np.arange(len(full) - 1), (ids + done.tokens)[1:]]
    np.testing.assert_allclose([token.logprob for token in done.logprobs], expected[-5:], atol=1e-4)
    np.testing.assert_allclose(Programs(loaded).losses(ids, 1), -expected[:-5], atol=1e-4)
    assert f"Reading the prompt: {len(ids)} of {len(ids)} tokens" in caplog.text


def test_a_longer_window_changes_nothing_within_the_trained_one():
    loaded, ids = recall_model().loaded, list(range(260, 300))
    longer = with_max_length(loaded, 256)
    np.testing.assert_allclose(full_pass_logprobs(longer, ids), full_pass_logprobs(loaded, ids), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("gpt2", "position table"), ("reformer", "position table"), ("trax_transformer", "for one length")],
)
def test_a_model_that_is_tied_to_its_length_refuses_more_and_accepts_less(name, reason):
    loaded = lively_model(name).loaded
    with pytest.raises(UserError, match=f"more than the 48 tokens .*{reason}.* Use at most 48"):
        with_max_length(loaded, 49)
    assert with_max_length(loaded, 32).model.max_len == 32


@pytest.mark.parametrize("command", [["generate", "-prompt", "a"], ["chat"], ["serve", "-port", "0"]])
def test_each_command_refuses_a_window_that_the_model_cannot_have(command, tmp_path, capsys):
    folder = save(lively_model(), tmp_path / "bundle")
    for length, said in (("49", "position table"), ("0", "max_length")):
        assert main([*command, "-dir", folder, "-max_length", length]) == 2
        assert said in capsys.readouterr().err


def test_a_file_is_one_prompt_and_max_length_keeps_all_of_it(tmp_path, capsys):
    (tmp_path / "page.txt").write_text(PROSE, encoding="utf-16")
    flags = ["-dir", save(recall_model(), tmp_path / "bundle"), "-prompt_file", str(tmp_path / "page.txt")]
    assert main(["generate", *flags, "-max_tokens", "0"]) == 0
    assert "To read it all, raise -max_length" in capsys.readouterr().err
    assert main(["generate", *flags, "-max_tokens", "0", "-max_length", "256", "-json"]) == 0
    printed = capsys.readouterr()
    assert "cut" not in printed.err
    assert [done["prompt"] for done in json.loads(printed.out)["completions"]] == [PROSE]


@pytest.mark.parametrize(("trained_with", "max_length", "shown"), [(4, 256, None), (4, 48, 4), (0, 256, 0)])
def test_a_longer_window_shows_every_turn_to_a_model_that_knows_turns(monkeypatch, trained_with, max_length, shown):
    loaded = recall_model("pairs").loaded
    loaded = dataclasses.replace(loaded, template=loaded.template.with_history(trained_with))
    monkeypatch.setattr(generator, "load_model", lambda *_: loaded)
    assert generator.load_for_generation("anywhere", max_length=max_length).template.history == shown
