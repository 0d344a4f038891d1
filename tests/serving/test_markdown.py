"""The route from which the chat page gets an answer's Markdown as a tree."""

import pytest

from reloom.serving.markdown import LONGEST, elements
from tests.serving.servers import EchoEngine, serving


@pytest.mark.parametrize(
    "text",
    [
        "42.",
        "<b onclick=x>a</b> &amp;",
        "![a *b*](https://example.com/é.png)",
        "[a](javascript:x) [b](vbscript:x) [c](file:///x) [d](//example.com)",
        "[hidden]: https://example.com",
        "- " * 12 + "too deep",
        "![" + "*a " * 600 + "b* " * 600 + "](https://example.com)",
        "|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250,
    ],
    ids=lambda text: text[:12],
)
def test_what_is_unsafe_or_would_be_lost_stays_as_written(text):
    assert elements(text) == [["p", {}, text]]


def test_a_list_keeps_its_own_numbers():
    ((_, _, *items),) = elements("1969. Moon\n1989. Web")
    assert items == [["li", {"value": 1969}, ["p", {}, "Moon"]], ["li", {"value": 1989}, ["p", {}, "Web"]]]


def test_the_route_has_the_servers_guards():
    with serving(EchoEngine(), key="secret") as client:

        def post(text, **headers):
            return client.post("/markdown", json={"text": text}, headers={"Authorization": "Bearer secret", **headers})

        assert post("*a*").json() == [["p", {}, ["em", {}, "a"]]]
        refused = [post("a", Authorization="no"), post("a", Origin="null"), post("a" * (LONGEST + 1)), post(5)]
        assert [response.status_code for response in refused] == [401, 403, 400, 400]
