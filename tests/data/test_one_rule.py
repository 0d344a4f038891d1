"""The ids before each scored answer are those that the server gives the model for the same turns."""

import json
import random
from importlib import metadata

import numpy as np
import pytest
import tokenizers

from reloom.data.examples import Conversation, Message, as_messages
from reloom.data.notes import Notes
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.pretrained import read_pretrained, with_trained_end
from reloom.data.templates import chat, sandbox
from reloom.data.templates.plain import PlainTemplate, RoleTemplate
from reloom.data.truncation import Splitter
from reloom.formats.vocabulary import hub_tokenizer
from reloom.serving.limits import Served
from reloom.serving.requests import ChatBody
from tests.data.chat_styles import R1, STYLES, model_files, styled_template
from tests.data.test_chat_templates import scored, talk, with_source
from tests.data.test_readers import jsonl
from tests.data.test_tool_calls import BARE, TAGGED, TOOLS

BLANKS = ["", "", "", " ", "\n", "\n\n", " \n"]


def random_request(chance, exchanges):
    """As a client sends it. Each text has a number of its own."""
    numbers = iter(range(100, 10**6))

    def text(word):
        return f"{chance.choice(BLANKS)}{word} {next(numbers)}{chance.choice(BLANKS)}"

    def answer(**fields):
        turn, kind = {"role": "assistant", "content": text("the weaver"), **fields}, chance.random()
        if kind < 0.2:
            turn["reasoning_content"] = text("because")
        elif kind < 0.4 and turn["content"]:
            turn["content"] = f"<think>\n{text('because')}\n</think>\n\n{turn['content']}"
        return turn

    turns, has_tools = [{"role": "system", "content": text("rule")}] * (chance.random() < 0.4), chance.random() < 0.5
    for _ in range(exchanges):
        turns.append({"role": "user", "content": text("why")})
        while has_tools and chance.random() < 0.4:
            function = {"name": "tide", "arguments": json.dumps({"port": f"é {next(numbers)}"})}
            turns.append(
                answer(content=None, tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": function}])
            )
            turns += [
                {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": text("at")}
                for _ in range(chance.randint(1, 2))
            ]
        turns.append(answer())
    return {"messages": turns} | ({"tools": TOOLS} if has_tools else {})


def served_ids(template, request):
    (prompt,) = ChatBody.parse(json.dumps(request).encode()).prompts(Served("model", template, 10**6))
    return template.frame(prompt.messages).ids


def trained_answers(cache):
    """Each answer's ids, with all that precede them."""
    for index in range(cache.n_bare):
        context, response, _ = cache.bare(index)
        yield cache.template.wrap(context.tolist(), True).ids, [*response.tolist(), *cache.template.end_ids]
    for index in range(cache.n_framed):
        ids, is_scored = cache.framed(index)[1]
        for start, end in np.flatnonzero(np.diff(np.r_[False, is_scored, False])).reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:end].tolist()


def require_the_rule(template, write, tmp_path):
    chance = random.Random(0)
    requests = [random_request(chance, exchanges) for exchanges in (*[1, 2, 3] * 5, 12)]
    data = DataOptions(write("a.jsonl", jsonl(*requests)), holdout=0)
    cache = prepare(data, TokenizerOptions(), tmp_path, template.tokenizer, template).train
    asked = [(r, i) for r in requests for i, turn in enumerate(r["messages"]) if turn["role"] == "assistant"]
    for (request, index), (prompt, response) in zip(asked, trained_answers(cache), strict=True):
        assert prompt == served_ids(cache.template, request | {"messages": request["messages"][:index]})
        assert response[-1] == template.end_ids[0]
        turn, written = request["messages"][index], template.spelt(response)
        said = f"{turn['content']} {turn.get('reasoning_content')} {turn.get('tool_calls')}".replace("\\u00e9", "")
        numbers = [word for word in said.replace('"', " ").split() if word.isdecimal()]
        assert numbers and all(written.count(number) == 1 for number in numbers), (turn, written)


STAND_INS = {
    **{style: lambda _, style=style: styled_template(style) for style in STYLES},
    "tagged calls": lambda _: with_source(TAGGED, "qwen3"),
    "bare calls": lambda _: with_source(BARE, "llama3"),
    "r1": lambda _: with_source(R1, "qwen3"),
    "roles": RoleTemplate,
    "plain": PlainTemplate,
}


@pytest.mark.parametrize("name", STAND_INS)
def test_every_answer_is_learnt_whole_after_the_server_s_prompt(name, byte_tokenizer, write, tmp_path):
    require_the_rule(STAND_INS[name](byte_tokenizer), write, tmp_path)


PUBLISHED = {
    "qwen3": "qwen3", "qwen2_5": "qwen2", "llama3": "llama3", "llama3_1": "llama3", "gemma3": "gemma3",
    "gemma": "gemma3", "smollm2": "qwen2", "deepseek_r1_distill": "qwen3", "qwen3_5_think": "qwen3",
    "smollm3": "qwen3", "lfm2": "qwen2", "lfm2_2_5": "qwen2", "olmo3_instruct": "qwen2",
    "phi3_5": "qwen2", "phi4_mini": "qwen2", "mistral_7b_v0_3": "llama3", "mistral_nemo": "llama3",
}  # fmt: skip


@pytest.mark.integration
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_rule_holds_for_published_templates(name, write, tmp_path):
    source = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_bytes()
    files = model_files(PUBLISHED[name])
    tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.add_special_tokens(["<\uff5cend▁of▁sentence\uff5c>"])
    files = files | {"chat_template.jinja": source, "tokenizer.json": tokenizer.to_str().encode()}
    require_the_rule(read_pretrained(files), write, tmp_path)


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "base", "roles", "plain"])
def test_an_exported_template_writes_tools_and_calls_as_training_does(name, byte_tokenizer):
    template, chance = STAND_INS[name](byte_tokenizer), random.Random(1)
    template = type(template)(**vars(template) | {"knows_tools": True, "system": "Rule."})
    for request in (random_request(chance, 3) for _ in range(8)):
        messages = as_messages(request["messages"][:-1], request.get("tools", ()))
        turns = [{"role": m.role, "content": m.content, **m.fields} for m in as_messages(request["messages"][:-1])]
        variables = {
            "messages": turns,
            "tools": request.get("tools"),
            "add_generation_prompt": True,
            "bos_token": "<bos>",
        }
        exported = sandbox.render(template.jinja(template.tokenizer.token_name), variables)
        assert exported == template.spelt(template.frame(messages).ids)


@pytest.mark.parametrize(("history", "asks", "is_kept"), [(0, True, False), (0, False, True), (None, True, True)])
def test_a_hugging_face_export_prompts_with_the_server_s_history(history, asks, is_kept):
    files = hub_tokenizer(styled_template("qwen2").with_history(history), 64)
    variables = {"messages": [turn._asdict() for turn in talk("Ottoline", "a", "Who?")], "add_generation_prompt": asks}
    text = sandbox.render(json.loads(files["tokenizer_config.json"])["chat_template"], variables)
    assert "Who?" in text and ("Ottoline" in text) == is_kept


def test_a_prompt_that_opens_the_reasoning_is_followed_by_it():
    messages = talk("q", "<think>\nhm\n</think>\n\none", "r", "two")
    assert scored(with_source(R1, "qwen3"), messages) == [
        "hm\n</think>\n\none<|im_end|>",
        "\n</think>\n\ntwo<|im_end|>",
    ]


def test_a_conversation_is_one_sequence_until_a_prompt_departs_from_it():
    template = styled_template("qwen2")
    assert len(template.sequences(talk(*["q", "a"] * 30))) == 1
    broken = template.sequences(talk(*["q", "a"] * 20, "q", "\n\na", *["q", "a"] * 9))
    assert [sum(turn.scored for turn in part.messages) for part in broken] == [21, 9]


def test_a_template_that_counts_its_turns_is_followed_through_a_long_conversation():
    source = "{% for turn in messages %}{{ loop.index }}:{{ turn.content }}<|im_end|>{% endfor %}"
    template = with_source(source + "{% if add_generation_prompt %}{{ messages | length + 1 }}:{% endif %}")
    (whole,) = template.sequences(talk(*["q", "a"] * 20))
    assert template.spelt(whole.encoded.ids).endswith("39:q<|im_end|>40:a<|im_end|>")


def test_the_work_grows_with_the_length_of_a_conversation(monkeypatch):
    template, requests = styled_template("qwen2"), []
    monkeypatch.setattr(chat, "render_all", lambda *given: requests.append(given[1]) or sandbox.render_all(*given))
    template.sequences(talk(*["q", "a"] * 200))
    assert len(requests) < 30 and sum(len(case["messages"]) for cases in requests for case in cases) < 15 * 400


@pytest.mark.parametrize("edges", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}])
def test_the_rule_holds_for_an_end_of_turn_that_takes_in_its_neighbours(edges):
    files = model_files("qwen2")
    description = json.loads(files["tokenizer.json"])
    next(token for token in description["added_tokens"] if token["content"] == "<|im_end|>").update(edges)
    template = read_pretrained(files | {"tokenizer.json": json.dumps(description).encode()})
    messages = talk("why ", "so.", "how", "thus.", "when\n", "now.")
    ids, is_scored = template.sequences(messages)[-1].encoded
    prompt = template.frame(messages[:-1]).ids
    assert ids[: len(prompt)].tolist() == prompt and is_scored[len(prompt) - 1 :][:2].tolist() == [False, True]


def test_pieces_of_a_long_conversation_keep_the_rule():
    template = styled_template("qwen3")
    (conversation,) = template.adapt(Conversation.of(talk(*["the weaver", "wove"] * 9)), Notes())
    pieces = [
        p for part in template.sequences(conversation.messages) for p in Splitter(template, 90, False).pieces(*part)
    ]
    prompts = [template.frame(talk(*["the weaver", "wove"] * count, "the weaver")).ids for count in range(9)]
    assert len(pieces) == 9 and all(ids[: is_scored.argmax()].tolist() in prompts for ids, is_scored in pieces)


@pytest.mark.parametrize("style", ["qwen2", "llama3", "gemma3"])
def test_an_end_of_turn_that_was_never_trained_gives_way_to_the_end_of_text(style):
    template, (end_of_text, end_of_turn, *_) = styled_template(style), STYLES[style][1]
    rows = np.random.default_rng(0).normal(size=(template.tokenizer.vocab_size, 16))
    assert with_trained_end(template, lambda: rows) is template
    rows[template.end_ids[0]] = rows[template.end_ids[1]]  # As some publishers mend an untrained one.
    assert with_trained_end(template, lambda: rows) is template
    rows[template.end_ids[0]] = rows[5] + 0.001
    tuned = with_trained_end(template, lambda: rows)
    assert scored(tuned, talk("q", "a")) == [f"a{end_of_text}"] and tuned.spelt(tuned.end_ids) == end_of_text
    assert end_of_turn not in tuned.jinja(str) + tuned.prompt_text([Message("user", "q")])


def test_tags_that_a_base_model_never_learnt_are_spelt_in_pieces():
    template = styled_template("qwen3")
    (opening,), (closing,) = map(template.tokenizer.encode, ("<think>", "</think>"))
    rows = np.random.default_rng(0).normal(size=(template.tokenizer.vocab_size, 16))
    rows[[template.end_ids[0], opening]] = rows[5]
    tuned, turns = with_trained_end(template, lambda: rows), talk("q", "<think>\nHm\n</think>\n\na")
    assert scored(tuned, turns) == ["<think>\nHm\n</think>\n\na<|endoftext|>"]
    assert closing in (ids := tuned.encode(turns).ids) and opening not in ids
    assert tuned.tokenizer.vocab_size == len(rows) and opening in tuned.tokenizer.control_ids


def test_the_end_of_text_is_found_where_the_files_name_only_the_end_of_turn():
    settings = {"eos_token": "<|im_end|>", "bos_token": "<|im_start|>", "chat_template": STYLES["qwen2"][0]}
    template = read_pretrained(model_files("qwen2") | {"tokenizer_config.json": json.dumps(settings).encode()})
    rows = np.random.default_rng(0).normal(size=(template.tokenizer.vocab_size, 16))
    rows[template.end_ids[0]] = rows[5]
    assert scored(with_trained_end(template, lambda: rows), talk("q", "a")) == ["a<|endoftext|>"]


@pytest.mark.parametrize(
    ("source", "exchanges", "history"),
    [("qwen2", 1, None), ("base", 1, 0), ("base", 2, None), (None, 1, 0), (None, 2, None)],
)
def test_only_a_model_that_never_saw_a_second_turn_is_shown_no_history(source, exchanges, history, write, tmp_path):
    def tuned(template, exchanges):
        record = {"messages": [turn._asdict() for turn in talk(*["q", "a"] * exchanges)]}
        data = DataOptions(write(f"{exchanges}.jsonl", jsonl(record)), holdout=0)
        return prepare(data, TokenizerOptions(), tmp_path, template and template.tokenizer, template).template

    first = tuned(source and styled_template(source), exchanges)
    assert first.history == tuned(first, 1).history == history
