"""`python -m insightface_cb`."""

import sys

from insightface_cb.cli import main

if __name__ == "__main__":
    sys.exit(main())
