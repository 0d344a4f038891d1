"""Runs a `reloom` command as a user would, and adds its peak memory to its JSON result."""

import contextlib
import io
import json
import sys

from benchmarks.harness import peak_megabytes
from reloom.cli.main import launch

if __name__ == "__main__":
    sys.argv.append("-json")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = launch()
    if status:
        sys.exit(status)
    print(json.dumps({**json.loads(output.getvalue()), "peak_megabytes": peak_megabytes()}))
