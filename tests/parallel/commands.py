"""Runs several `reloom` commands in one process, which then imports Trax and meets the other hosts only once."""

import json
import os
import sys

from reloom.cli.main import main
from tests.store import bucket

if __name__ == "__main__":
    if "MOCK_BUCKET" in os.environ:
        bucket.install(os.environ["MOCK_BUCKET"], setattr)
    print(json.dumps([main(arguments) for arguments in json.loads(sys.argv[1])]))
