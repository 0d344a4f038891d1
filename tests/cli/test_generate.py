"""`reloom generate` and `reloom chat`."""

import dataclasses
import io
import json

import pytest

from reloom.cli.main import main
from reloom.generation import generator
from reloom.generation.generator import Completion, Generator
from tests.generation.models import lively_model, save
from tests.store.samples import recorded_folder, tokenizer

SHORT = ["-seed", "1", "-max_tokens", "3", "-min_tokens", "3"]


@pytest.fixture
def model(monkeypatch):
    """Stands in for reading a folder, so that every command reuses one model's compiled code."""
    monkeypatch.setattr(generator, "load_model", lambda *_: lively_model().loaded)
    return lively_model()


def reply(model, prompt):
    return model.generate(prompt, seed=1, max_tokens=3, min_tokens=3).text


def completions(capsys, *arguments):
    assert main([*arguments, "-json"]) == 0
    return json.loads(capsys.readouterr().out)["completions"]


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    return captured.err


def test_generate_prints_the_continuations_alone(model, capsys):
    assert (
        main(["generate", "-prompt", "a", *SHORT]) == main(["generate", "--prompt", "a", "-prompt", "b", *SHORT]) == 0
    )
    assert capsys.readouterr().out == "".join(reply(model, prompt) + "\n" for prompt in "aab")


def test_every_flag_reaches_the_sampler(model, capsys):
    settings = dict(max_tokens=30, min_tokens=2, temperature=1.5, top_k=40, top_p=0.8, repetition_penalty=1.7, seed=5)
    settings |= dict(min_p=0.05, presence_penalty=0.5, frequency_penalty=-0.3)
    flags = [*(f"-{name}={value}" for name, value in settings.items()), "-logit_bias", "300=3", "-ignore_eos"]
    settings |= dict(logit_bias={300: 3}, ignore_eos=True)
    stop = model.generate("a", **settings).text[15:18]
    printed = completions(capsys, "generate", "-prompt", "a", f"-stop={stop}", "-stop", "never", *flags)
    assert [Completion(**done) for done in printed] == [model.generate("a", stop=stop, **settings)]
    assert list(printed[0]) == ["prompt", "text", "tokens", "finish_reason"]


def test_logprobs_are_printed_as_json_and_may_cover_the_prompt(model, capsys):
    (done,) = completions(capsys, "generate", "-prompt", "the weaver", "-echo", "-logprobs", "2", *SHORT)
    prompt = model.loaded.tokenizer.encode("the weaver")
    assert [entry["token"] for entry in done["logprobs"]] == prompt + done["tokens"]
    assert done["text"] == "the weaver" + reply(model, "the weaver") and len(done["logprobs"][-1]["top"]) == 2
    assert "-json" in refusal(capsys, "generate", "-prompt", "a", "-logprobs", "2")
    assert "42=-5" in refusal(capsys, "generate", "-prompt", "a", "-logit_bias", "the")
    assert "0 to 319" in refusal(capsys, "generate", "-prompt", "a", "-logit_bias", "320=1")


def test_min_tokens_alone_raises_the_default_limit(model, capsys):
    assert len(completions(capsys, "generate", "-prompt", "a", "-min_tokens", "130", "-ignore_eos")[0]["tokens"]) == 130


def test_an_answer_runs_to_its_end_and_a_cut_is_shown(model, capsys):
    (done,) = completions(capsys, "generate", "-prompt", "a", "-min_tokens", "130", "-seed", "0")
    assert len(done["tokens"]) >= 130 and done["finish_reason"] == "stop"
    for command in ("generate", "chat"):
        assert main([command, "-dir", "bundle", "-prompt", "a", "-max_tokens", "2", "-temperature", "0"]) == 0
        assert "cut at 2 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_come_from_a_file_or_standard_input(model, capsys, tmp_path, monkeypatch, encoding):
    content = "안녕 😀\r\n\r\n b\u2028c \r\n".encode(encoding)
    (tmp_path / "prompts.txt").write_bytes(content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    for source in (str(tmp_path / "prompts.txt"), "-"):
        printed = completions(capsys, "generate", "-prompts", source, *SHORT)
        assert [done["prompt"] for done in printed] == ["안녕 😀", " b\u2028c "]


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (b"\n", "holds no text"), (b"a\n\xbe\xc8", "line 2")]
)
def test_a_bad_prompts_file_is_named(capsys, tmp_path, content, cause):
    if content:
        (tmp_path / "prompts.txt").write_bytes(content)
    message = refusal(capsys, "generate", "-prompts", tmp_path / "prompts.txt")
    assert "prompts.txt" in message and cause in message


def test_only_a_model_of_text_needs_no_prompt(model, capsys, monkeypatch):
    assert "-prompt" in refusal(capsys, "generate")
    monkeypatch.setattr(generator, "load_model", lambda *_: lively_model(kind="text").loaded)
    assert completions(capsys, "generate", *SHORT)[0]["text"] == reply(lively_model(kind="text"), "")


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    "flag", ["-top_p=2", "-temperature=-1", "-max_tokens=-1", "-stop=", "-devices=0", "-devices=99"]
)
def test_a_setting_out_of_range_is_refused_before_the_folder_is_read(capsys, command, flag):
    message = refusal(capsys, command, "-dir", "nowhere", "-prompt", "a", flag)
    assert flag[1:].partition("=")[0] in message and "out of range" in message


def test_a_folder_without_a_model_is_refused(capsys, tmp_path):
    assert "holds no trained model" in refusal(capsys, "generate", "-dir", tmp_path, "-prompt", "a")
    recorded_folder(tmp_path)
    assert "no checkpoint yet" in refusal(capsys, "chat", "-dir", tmp_path)


def test_a_tokenizer_that_does_not_match_is_refused(capsys, tmp_path):
    recorded_folder(tmp_path / "run")
    save(lively_model(), tmp_path / "bundle")
    for folder in (tmp_path / "run", tmp_path / "bundle"):
        (folder / "bpe.model").write_bytes(tokenizer(280).files()["bpe.model"])
        message = refusal(capsys, "generate", "-dir", folder, "-prompt", "a")
        assert "bpe.model" in message or "tokenizer" in message


def test_chat_streams_replies_and_carries_earlier_turns(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\n/tmp\r\n/reset\nc\n/quit\nd\n"))
    assert main(["chat", *SHORT]) == 0
    first = reply(model, "a")
    assert capsys.readouterr().out == f"{first}\n{reply(model, f'a | {first} | /tmp')}\n{reply(model, 'c')}\n"


@pytest.mark.parametrize("history", [0, 1])
def test_history_limits_the_turns_carried(model, capsys, history):
    first, second = completions(capsys, "chat", "-prompt", "a", "-prompt", "b", "-history", str(history), *SHORT)
    assert second["prompt"] == f"{first['text']} | " * history + "b"


def test_a_model_is_prompted_and_sampled_as_it_was_trained_to_be(model, capsys, monkeypatch):
    template = dataclasses.replace(model.loaded.template, history=0, sampling={"temperature": 0, "top_p": 7})
    monkeypatch.setattr(generator, "load_model", lambda *_: dataclasses.replace(model.loaded, template=template))
    script = ["chat", "-prompt", "a", "-prompt", "b", *SHORT]
    greedy = model.generate("b", temperature=0, min_tokens=3, max_tokens=3).text
    assert completions(capsys, *script)[1]["text"] == greedy != reply(model, "b")
    assert completions(capsys, *script, "-temperature", "0.8")[1]["text"] == reply(model, "b")
    assert completions(capsys, *script, "-history", "2")[1]["prompt"].startswith("a | ")


def test_a_long_chat_drops_its_oldest_turns_whole_and_says_so_once(model, capsys):
    assert main(["chat", *(f"-prompt=number {n}" for n in range(9)), "-json", *SHORT]) == 0
    captured = capsys.readouterr()
    printed = json.loads(captured.out)["completions"]
    turns = [turn for n, done in enumerate(printed) for turn in (f"number {n}", done["text"])][:-1]
    assert printed[-1]["prompt"] in [" | ".join(turns[first:]) for first in range(1, len(turns) - 1)]
    assert captured.err.count("Warning") == 1 and "oldest turns" in captured.err


def test_ctrl_c_at_a_terminal_ends_the_reply_but_not_the_chat(model, capsys, monkeypatch):
    def interrupted(self, prompt, **sampling):
        yield self.loaded.template.prompt_text(prompt)
        raise KeyboardInterrupt

    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})
    monkeypatch.setattr(Generator, "stream", interrupted)
    monkeypatch.setattr("sys.stdin", terminal("a\nb\n"))
    assert main(["chat"]) == 0
    assert capsys.readouterr().out == "a\na | b\n"
    assert main(["chat", "-prompt", "a"]) == 130


def test_chat_reads_utf8_in_any_locale_and_names_a_line_that_is_not(model, capsys, monkeypatch):
    content = "\ufeff안녕\n".encode() + b"\xbe\xc8\nb\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content), "ascii"))
    assert main(["chat", *SHORT]) == 2
    captured = capsys.readouterr()
    assert captured.out == reply(model, "안녕") + "\n" and "line 2" in captured.err

    terminal = type("Terminal", (io.TextIOWrapper,), {"isatty": lambda self: True})
    monkeypatch.setattr("sys.stdin", terminal(io.BytesIO(content), "ascii"))
    assert [done["prompt"] for done in completions(capsys, "chat", "-history", "0", *SHORT)] == ["안녕", "b"]
