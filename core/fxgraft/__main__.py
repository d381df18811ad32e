"""``python -m fxgraft``."""

import sys

from fxgraft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
