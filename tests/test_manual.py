"""Runs the manual's commands as they are written, page by page, with tiny settings and made-up files."""

import functools
import io
import itertools
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import reloom
from reloom.cli.main import main
from reloom.generation.engine import Engine
from tests.runs import PAIRS
from tests.serving.servers import serving

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "data/README.md", "export/README.md", *(f"docs/{x.name}" for x in sorted(ROOT.glob("docs/*.md")))]
RECALL, OBJECTIVES = "docs/recall.md", "docs/objectives.md"
PROGRAMS = ["docs/structured.md", "docs/tools.md"]  # Their blocks of code run too.
SLOW = ["docs/comparing.md", "docs/gin.md", "docs/runs.md", "docs/serving.md"]  # Other tests cover their commands.
# These name another machine, a service or a disk, or a file that only Trax writes. Their own tests use stand-ins.
ELSEWHERE = re.compile(r"-tpu|-coordinator|-topology|://|hf:|/mnt/|\.pkl")
HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A folder of that name takes its place.
SMALLER = {
    "-steps": lambda steps: max(2, int(steps) // 1000),
    "-minutes": lambda _: 0.001,
    "-max_length": lambda _: 128,
    "-seeds": lambda _: 1,
}
QUICK = ["run.steps = 2", "run.epochs = None", "run.samples = 0", "run.batch_size = 4", "data.max_length = 64"]
SMALL = ["sizes.d_model = 32", "sizes.n_layers = 2", "sizes.n_heads = 2", "tokenizer.vocab_size = 300"]


def commands(page):
    text = (ROOT / page).read_text().replace("\\\n", "")
    lines = re.findall(r"^(?:    )?(?:reloom|python train\.py)( .*|)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if not ELSEWHERE.search(line)]


def tiny(words):
    command, *flags = words if words and not words[0].startswith("-") else ["train", *words]
    flags = [str(SMALLER.get(flag, str)(word)) for flag, word in zip(["", *flags], flags, strict=False)]
    if command in ("train", "sweep"):
        bindings = QUICK if "-init_from" in flags else QUICK + SMALL
        flags = [*(word for binding in bindings for word in ("-gin", binding)), *flags]
    return [command, *flags]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    talks = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
    files = {
        "chat.jsonl train.jsonl val.jsonl mine.jsonl facts.jsonl": "".join(json.dumps(talk) + "\n" for talk in talks),
        "pairs.tsv talk.tsv my-pairs.tsv data/context-val.txt": "".join(f"{q}\t{a}\n" for q, a in PAIRS),
        "faq.csv": "question,answer\n" + "".join(f"{q},{a}\n" for q, a in PAIRS),
        "train.csv test.csv": "text,category\n" + "".join(f"{q},label_{len(a)}\n" for q, a in PAIRS),
        "play.csv": "speaker,line,scene\n" + "".join(f"Ann,{q},{n}\nCook,{a},{n}\n" for n, (q, a) in enumerate(PAIRS)),
        "novel.txt chat.txt corpus.txt general/book.txt": "".join(f"{q} {a}.\n" for q, a in PAIRS * 8),
        "prompt.txt prompts.txt": "What follows 3?\n",
    }
    for names, text in files.items():
        for name in names.split():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in (
            "train -dir made/mine -config llama -train chat.jsonl",
            f"export -dir made/mine -format huggingface -out {HUB_ID}",
            f"train -dir made/bot -init_from {HUB_ID} -train chat.jsonl",
            "train -dir made/train -config reformer -train pairs.tsv",
            "train -dir made/runs/recall -config recall -train novel.txt",
        ):
            assert main(tiny(line.split())) == 0
    return folder


def bring_the_runs_that_it_reads(words):
    for flag, name in itertools.pairwise(words):
        is_read = flag == "-init_from" or (flag == "-dir" and words[0] not in ("train", "sweep", "import"))
        if is_read and not Path(name).exists():
            shutil.copytree(Path("made", name), name)


def serves(words):
    with subprocess.Popen([sys.executable, "-m", "reloom", *words, "-port", "0", "-json"], stdout=subprocess.PIPE) as x:
        try:
            with urllib.request.urlopen(json.loads(x.stdout.readline())["url"]) as response:
                return response.status == 200
        finally:
            x.kill()


@pytest.mark.integration
@pytest.mark.usefixtures("no_xla_flags")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page in SLOW))
        for page in PAGES
        if commands(page) and page not in (RECALL, *PROGRAMS)
    ],
)
def test_every_command_of_a_page_succeeds(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "work"))
    if page == OBJECTIVES:
        runpy.run_path(str(ROOT / "docs/examples/write_feedback.py"))
        Path("rewards.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0])
    for words in map(tiny, commands(page)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        if words[0] == "train" and "-dir" not in words:  # Each such example stands alone.
            shutil.rmtree("train", ignore_errors=True)
        bring_the_runs_that_it_reads(words)
        assert serves(words) if words[0] == "serve" else main(words) == 0, shlex.join(words)


@pytest.mark.integration
@pytest.mark.usefixtures("no_xla_flags")
def test_the_guide_to_recall_runs_from_its_first_step_to_its_last(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("novel.txt").write_text("".join(f"{q} {a}.\n" for q, a in PAIRS * 8))
    (write_examples, write_book, ask), (scatter, train, generate) = blocks_of(RECALL), commands(RECALL)
    exec(write_examples, {})
    assert main([*scatter, "-count", "200"]) == main(tiny(train)) == 0
    subprocess.run(["sh", "-c", write_book], check=True)
    capsys.readouterr()
    assert main([*generate, "-max_tokens", "4", "-json"]) == 0
    first, _ = json.loads(capsys.readouterr().out)["completions"]
    exec(ask.replace("temperature=0", "temperature=0, max_tokens=4"), {})
    assert capsys.readouterr().out == first["text"] + "\n"


@pytest.mark.integration
def test_the_notebook_fine_tunes_chats_and_exports(workspace, tmp_path, monkeypatch, capsys):
    shutil.copytree(workspace / HUB_ID, tmp_path / HUB_ID)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reloom, "train", functools.partial(reloom.train, gin=QUICK), raising=False)
    cells = json.loads((ROOT / "docs/examples/finetune.ipynb").read_text())["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install == "%pip install -q ./reloom"  # With no extra, as in tests/test_install.py.
    exec("\n".join(code), names := {})
    assert names["run"].step == 2 and capsys.readouterr().out.count("\nBot: ") == 2
    assert Path("bot-gguf/model.gguf").read_bytes()[:4] == b"GGUF"
    assert Path("bot-huggingface/model.safetensors").exists()


def blocks_of(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.integration
def test_the_guide_to_constraints_gives_answers_that_fit(workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(workspace / "made" / "bot", tmp_path / "bot").parent)
    write_schema, program = blocks_of(PROGRAMS[0])
    subprocess.run(["sh", "-c", write_schema], check=True)
    for words, pattern in zip(commands(PROGRAMS[0]), ("Yes|No", r"\d{4}", r'\{"name":.*"guests":.*\}'), strict=True):
        assert main(words) == 0 and re.fullmatch(pattern, capsys.readouterr().out[:-1])
    exec(program, {})
    assert 1 <= int(capsys.readouterr().out) <= 20


@pytest.mark.integration
def test_the_guide_to_tools_runs_from_its_first_step_to_its_last(workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(workspace / HUB_ID, HUB_ID)
    runpy.run_path(str(ROOT / "docs" / "examples" / "write_calls.py"), run_name="__main__")
    for name in ("calls.jsonl", "calls-test.jsonl"):
        Path(name).write_text("".join(Path(name).read_text().splitlines(keepends=True)[: 4 if "test" in name else 30]))
    for words in map(tiny, commands(PROGRAMS[1])):
        assert words[0] == "serve" or main(words + ["-max_tokens", "8"] * (words[0] == "generate")) == 0, words
    assert "call_accuracy" in capsys.readouterr().out
    loaded, (program,) = reloom.load("caller").loaded, blocks_of(PROGRAMS[1])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(Engine(loaded, slots=1), template=loaded.template, slots=1, max_tokens=400) as http:
        # So brief a run has not learnt when to call, or when to end a string.
        demand = f'"tool_choice": "required", "logit_bias": {{{loaded.tokenizer.encode(chr(34))[0]}: 100}}'
        program = program.replace('"temperature": 0', f'{demand}, "parallel_tool_calls": False')
        exec(program.replace("http://127.0.0.1:8000", str(http.base_url)), {})
    assert capsys.readouterr().out.startswith("get_weather {'city': ")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", (ROOT / page).read_text()):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], target
