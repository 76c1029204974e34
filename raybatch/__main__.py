"""Runs `python -m raybatch`, which is the same as the `raybatch` command."""

import sys

from raybatch.cli import main

sys.exit(main())
