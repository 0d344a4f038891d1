"""Runs several `reloom` commands in one process, which then imports Trax and meets the other hosts only once."""

import json
import os
import sys

from reloom.cli.main import main
from reloom.store import run_folder
from tests.store import bucket

if __name__ == "__main__":
    run_folder.SHARING_SECONDS = 0  # One machine's disk shows a new file at once.
    bucket.install(os.environ["MOCK_BUCKET"], setattr)
    print(json.dumps([main(arguments) for arguments in json.loads(sys.argv[1])]))
