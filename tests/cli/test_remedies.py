"""Each refusal is caused, and then what its message offers is done, in the message's own words where it has them."""

import shlex
from pathlib import Path

import pytest

from reloom.cli.main import main
from tests.formats.samples import refusal
from tests.runs import tiny_arguments

OLDER = Path(__file__).parents[1] / "config" / "older_project.gin"
TABLE = b"".join(b"question %d\tanswer %d\n" % (n, n) for n in range(30))


class ReadyError(Exception):
    """The run has its data and its model, and would now compile."""


@pytest.fixture
def train(tmp_path, monkeypatch):
    def stop(*_, **__):
        raise ReadyError

    monkeypatch.setattr("reloom.training.job._compile", stop)
    return lambda flags, name="reformer": tiny_arguments(tmp_path / "run", name, *shlex.split(flags))


def gin(*bindings):
    return " ".join(f"-gin {shlex.quote(binding)}" for binding in bindings)


@pytest.mark.parametrize(
    ("name", "content", "remedies"),
    [
        ("a.tsv", TABLE + b"alone\n", ["-format text", "-skip_bad_lines"]),
        ("a.tsv", TABLE + b"caf\xe9\tyes\n", ["-encoding cp1252", "-skip_bad_lines"]),
        ("a.csv", b'a,b\n"open,c\nd,e\n', ["-skip_bad_lines"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', ["-skip_bad_lines"]),
        ("a.jsonl", b'{"prompt": "a", "response": "b"}\n' * 2 + b"[" * 5000 + b"\n", ["-skip_bad_lines"]),
    ],
    ids=["a lone cell", "cp1252", "an open quote", "broken JSON", "deep JSON"],
)
def test_the_flags_offered_for_a_file_read_it(tmp_path, capsys, name, content, remedies):
    (tmp_path / name).write_bytes(content)
    command = ["inspect", str(tmp_path / name)]
    message = refusal(capsys, *command)
    for remedy in remedies:
        assert remedy in message and main([*command, *shlex.split(remedy)]) == 0


def test_plain_text_is_offered_without_the_flag_that_rules_it_out(tmp_path, capsys):
    (tmp_path / "a.tsv").write_bytes(TABLE + b"alone\n")
    assert "-format text without -columns" in refusal(capsys, "inspect", tmp_path / "a.tsv", "-columns", "1,2")


PUBLISHED = gin("run.model = @Decoder", "Decoder.reversible = True", "LoU.wiring = 'published'")


@pytest.mark.parametrize(
    ("flags", "said", "remedy"),
    [
        (f"-config {OLDER} -max_length 64", "Give -max_length 32", "-max_length 32"),
        (f"-config {OLDER} -max_length 64", "product is 64", gin("ReformerLM.pos_axial_shape = (8, 8)")),
        ("-vocab_size 100", "the minimum is 262", "-vocab_size 262"),
        ("-max_length 1", "at least 4", "-max_length 4"),
        (PUBLISHED, "LoU.wiring = 'residual'", gin("LoU.wiring = 'residual'")),
        (PUBLISHED, "Decoder.reversible = False", gin("Decoder.reversible = False")),
        (gin("sizes.n_heads = 3"), "set sizes.d_head", gin("sizes.d_head = 4")),
        (gin("FastReformer.axial_shape = (2, 3)"), "set it to None", gin("FastReformer.axial_shape = None")),
        (gin("FastReformer.axial_depths = (2, 3)"), "set it to None", gin("FastReformer.axial_depths = None")),
        (gin("FastReformer.max_len = 8"), "-max_length to 8", "-max_length 8"),
        (gin("FastReformer.max_len = 8"), "raise FastReformer.max_len", gin("FastReformer.max_len = 48")),
        (gin("run.model = None"), "run.model = @FastReformer", gin("run.model = @FastReformer")),
        (gin("mesh.tensor = 3"), "[1, 2, 4]", gin("mesh.tensor = 2")),
        (gin("run.steps = %n"), "Add a line n = ", gin("n = 3")),
    ],
)
def test_the_setting_offered_for_a_config_builds_it(train, capsys, flags, said, remedy):
    assert said in refusal(capsys, *train(flags))
    with pytest.raises(ReadyError):
        main(train(f"{flags} {remedy}"))


def test_an_axial_shape_alone_sets_the_length(train, tmp_path, capsys):
    (tmp_path / "bare.gin").write_text(OLDER.read_text().replace("ReformerLM.max_len = %n_tokens", ""))
    with pytest.raises(ReadyError):
        main(train(f"-config {tmp_path / 'bare.gin'}"))
    assert "sequences of 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-max_length 1000000000", "at most 16777216"),
        (gin("sizes.n_layers = 1000000000"), "16384 or less"),
        (gin("run.epochs = 1e308"), "over the limit"),
        ("-minutes 1e999", "-minutes inf is impossible"),
        (gin("run.learning_rate = 1e999"), "run.learning_rate is too large"),
        (gin("block.rope_scaling = {'factor': -1e999}"), "block.rope_scaling is too large"),
        (gin(f"run.epochs = {10**400}"), "run.epochs is too large"),
    ],
    ids=lambda text: text[:30],
)
def test_an_absurd_number_is_refused_before_any_data_is_read(train, monkeypatch, capsys, flags, said):
    monkeypatch.setattr("reloom.training.job.prepare_run", None)
    assert said in refusal(capsys, *train(flags))


def test_a_fault_in_a_module_beside_the_gin_file_is_given_its_line(train, tmp_path, capsys):
    (tmp_path / "dividing.py").write_text("\n1 / 0\n")
    (tmp_path / "own.gin").write_text("import dividing\n")
    assert "dividing.py, line 2" in refusal(capsys, *train(f"-config {tmp_path / 'own.gin'}"))


@pytest.mark.parametrize(
    ("line", "is_hinted"), [("Hi /n you /b {}\tYes./nNo", True), ("ls /bin/bash and/not /news {}\tHi", False)]
)
def test_data_full_of_symbols_gets_a_hint_that_works(tmp_path, capsys, line, is_hinted):
    (tmp_path / "a.txt").write_text("".join(line.format(n) + "\n" for n in range(30)))
    command = ["prepare", "-dir", str(tmp_path / "run"), "-train", str(tmp_path / "a.txt")]
    assert main(command) == 0
    hints = [line for line in capsys.readouterr().err.splitlines() if "tokenizer.symbols" in line]
    assert len(hints) == is_hinted
    for hint in hints:
        assert main([*command, *shlex.split(hint[hint.index("-gin") :])]) == 0
        assert "tokenizer.symbols" not in capsys.readouterr().err
        assert (tmp_path / "run" / "symbols.json").read_text() == '{"/b": "/b", "/n": "\\n"}'
