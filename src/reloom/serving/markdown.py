"""An answer's Markdown as a tree of elements, from which the chat page builds its own. No markup is ever passed on."""

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

Element = str | list[Any]  # Text, or [tag, attributes, *children].
LONGEST = 50_000  # Characters. The parser holds Python's lock, which the model's thread needs too.
_MOST_CELLS = 20_000
_DEEPEST = 19  # The parser drops what lies more than 20 levels deep.


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


# Entities are HTML. A reference's definition would be hidden, and could be repeated into gigabytes.
_PARSER = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["entity", "reference"])


def elements(text: str) -> list[Element]:
    """What is too large or too deep comes back as it was written."""
    if sum(map(_most_cells, text.split("\n\n"))) <= _MOST_CELLS and _depth(tokens := _PARSER.parse(text)) <= _DEEPEST:
        return _children(SyntaxTreeNode(tokens))
    return [["p", {}, text]]


def _most_cells(block: str) -> int:
    """A table's short rows are filled up, so a little text can make very many."""
    lines = block.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)


def _depth(tokens: list[Token]) -> int:
    return max((token.level + 1 + _depth(token.children or []) for token in tokens), default=0)


def _children(node: SyntaxTreeNode) -> list[Element]:
    return [element for child in node.children for element in _converted(child)]


def _converted(node: SyntaxTreeNode) -> list[Element]:
    match node.type:
        case "text":
            return [node.content] if node.content else []
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "image":
            return [f"![{node.content}]({_PARSER.normalizeLinkText(str(node.attrs['src']))})"]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {"language": node.info.strip().partition(" ")[0]}, node.content.removesuffix("\n")]]
        case "ordered_list" if len(node.children) == 1 and not node.children[0].children:  # Such as "42."
            return [["p", {}, node.children[0].info + node.markup]]
        case "inline":
            return _children(node)
    return [[node.tag, _attributes(node), *_children(node)]]


def _attributes(node: SyntaxTreeNode) -> dict[str, Any]:
    if node.type == "link":
        return {"href": node.attrs["href"]}
    if node.type == "list_item" and node.info:  # A browser would count on, and so change a list of years.
        return {"value": int(node.info)}
    return {"align": str(node.attrs["style"]).removeprefix("text-align:")} if "style" in node.attrs else {}
