"""Plain text: one document, or one a line."""

from collections.abc import Iterator

from reloom.data.examples import Example, document
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import InputFile


def read_text(file: InputFile) -> Iterator[Example]:
    hint = "" if file.options.format else " (-format lines makes one of each line)"
    file.choose(f"plain text, one document{hint}")
    if file.head.strip() or not file.head_is_all:
        yield from document(_decodable(file))


def read_lines(file: InputFile) -> Iterator[Example]:
    file.choose("plain text, one document a line")
    for number, line in file.lines():
        if UNDECODABLE in line:
            file.undecodable(number)
        elif line.strip():
            yield from document([line])
        else:
            file.tally(number, "Blank lines skipped")


def _decodable(file: InputFile) -> Iterator[str]:
    for line, block in file.blocks():
        # The line may be a whole book, so only the bad bytes go.
        stretches = block.split(UNDECODABLE)
        for stretch in stretches[:-1]:
            line += stretch.count("\n")
            file.undecodable(line, "Bytes skipped that do not decode")
        yield "".join(stretches)
