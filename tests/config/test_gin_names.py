"""Every gin name and parameter that the manual shows exists."""

import re

from reloom.config import session
from reloom.config.registry import parameters
from reloom.resources import ROOT

PAGES = [ROOT / "README.md", ROOT / "data/README.md", ROOT / "export/README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "architecture.md")
FILE_SUFFIXES = {"json", "jsonl"}  # As in run.json and data.jsonl.


def quoted(text):
    return re.findall(r"`([A-Za-z][\w.]*)`", text)


def keys_in_tables(page):
    """A bare parameter belongs to the name before it in its cell, else to the heading's, else to the paragraph's."""
    keys, heading, paragraph = set(), "", ""
    for part in page.split("\n\n"):
        if part.startswith("#"):
            heading = part
        elif not part.startswith("|"):
            paragraph = part
        else:
            header, _, *rows = [line.split("|")[1:] for line in part.splitlines()]
            for first, second, *_ in rows:
                if header[0].strip() == "Name":
                    keys |= {(name, parameter) for name in quoted(first) for parameter in quoted(second)}
                elif header[0].strip() == "Parameter":
                    names = quoted(heading) or quoted(paragraph)
                    for key in quoted(first):
                        name, _, parameter = key.rpartition(".")
                        names = [name] if name else names
                        assert names, f"nothing says whose parameter {key} is"
                        keys |= {(name, parameter) for name in names}
    return keys


def shown_keys():
    """Those of the reference's tables, of every binding, and of any mention under a name that these show."""
    keys = keys_in_tables((ROOT / "docs/gin.md").read_text(encoding="utf-8"))
    outside_python = re.sub(r"```python\n.*?```", "", MANUAL, flags=re.DOTALL)
    keys |= set(re.findall(r"(?<![\w.])([A-Za-z]\w*)\.(\w+) = ", outside_python))
    names = {name for name, _ in keys}
    mentions = re.findall(r"`(\w+)\.(\w+)`", MANUAL)
    return keys | {
        (name, parameter) for name, parameter in mentions if name in names and parameter not in FILE_SUFFIXES
    }


def test_every_parameter_shown_exists_in_reloom():
    keys = shown_keys()
    one_of_each_form = ["run.init_allow", "LSHBlock.key_tokens", "Qwen3.rope_base", "Muon.momentum", "mesh.tensor"]
    assert {tuple(key.split(".")) for key in one_of_each_form} <= keys
    for name, parameter in sorted(keys):
        entry = session.registered(name, "the manual")
        assert entry.selector == f"reloom.{name}" and parameter in parameters(entry.wrapped), f"{name}.{parameter}"


def test_every_reference_shown_exists():
    own_blocks = re.findall(r"@gin\.configurable\n(?:def|class) (\w+)", MANUAL)
    names = set(re.findall(r"(?<=[\s`\[])@([A-Za-z](?:[\w.]*\w)?)", MANUAL)) - {"gin.configurable", *own_blocks}
    assert {"DeltaBlock", "trax.models.ReformerLM"} <= names
    of_trax = {"Adam", "Adafactor", "multifactor"} | {name for name in names if name.startswith("trax.")}
    for name in sorted(names):
        assert session.registered(name, "the manual").selector.startswith("trax." if name in of_trax else "reloom.")
