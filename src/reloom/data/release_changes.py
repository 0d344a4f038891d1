"""What release 0.1 read in another way, for a run that it began."""

import shlex
from collections.abc import Mapping

from reloom.data.readers.names import ORIGIN, QUESTION, TASK, listing, meaning, own_name, quoted

_USES = ("system turn", "earlier turns", "label", "whether it is learnt")


def explain(keys: Mapping[str, Mapping[str, int]]) -> str:
    """`keys` has the uses of each key of the run's data."""
    depth = min((key.count(".") for key, uses in keys.items() if "response" in uses), default=0)

    def is_new(key: str, uses: Mapping[str, int]) -> bool:
        if "context" in uses:
            word = meaning(key).word
            is_second = word in (*QUESTION, *ORIGIN) and any(meaning(other).word == "instruction" for other in keys)
            return key.count(".") < depth or word in ("passage", "story", *TASK) or is_second
        return not uses.keys().isdisjoint(_USES) and own_name(key) != "weight"

    if new := [key for key, uses in keys.items() if is_new(key, uses)]:
        names = ",".join(dict.fromkeys(key.rpartition(".")[2] for key in new))
        return (
            f"Release 0.1 began this run, and passed over {listing(quoted(new))}, which Reloom now reads. "
            f"To read the files as it did, add -ignore {shlex.quote(names)}"
        )
    return (
        "Release 0.1 began this run. If the files are unchanged, it read them in another way: it chose other columns, "
        "or took a reply tree, a `function_call` turn or JSON in a cell for plain text. `reloom inspect` shows today's "
        "reading, and -columns chooses the columns."
    )
