import sys

from reloom.cli.main import main

sys.exit(main())
