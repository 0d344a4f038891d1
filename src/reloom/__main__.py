import sys

from reloom.cli.main import launch

sys.exit(launch())
