import sys

from raybatch.cli import main

sys.exit(main())
