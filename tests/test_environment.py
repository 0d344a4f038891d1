import os
import subprocess
import sys

import pytest

from reloom import resources

SCRIPT = """
import os, pathlib, sys
from reloom import environment
environment._HUGE_PAGE_POLICY = pathlib.Path(sys.argv[1])
environment.restart_with_huge_pages()
print(os.environ.get("GLIBC_TUNABLES"), sys.argv[2], input())
"""


@pytest.mark.parametrize(
    ("policy", "given", "expected"),
    [
        ("always [madvise] never", "", "glibc.malloc.hugetlb=1"),
        ("always [madvise] never", "glibc.malloc.arena_max=2", "glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"),
        ("always [madvise] never", "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
        ("[always] madvise never", "", ""),
        (None, "", ""),
    ],
)
def test_a_restart_for_huge_pages_keeps_arguments_input_and_the_users_choice(tmp_path, policy, given, expected):
    if policy:
        (tmp_path / "policy").write_text(policy)
    environment = {**os.environ, "PYTHONPATH": str(resources.ROOT / "src"), "GLIBC_TUNABLES": given}
    command = [sys.executable, "-c", SCRIPT, tmp_path / "policy", "two words"]
    done = subprocess.run(command, input="typed", capture_output=True, text=True, env=environment, timeout=60)
    assert done.stdout == f"{expected} two words typed\n"
