"""`python train.py ARGS` is `reloom train ARGS`, straight from a clone."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))
    from reloom.cli.main import launch

    sys.exit(launch("train"))
