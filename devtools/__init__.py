"""Programs for developers. Run one from the root of the clone, as `python -m devtools.NAME`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the `support` package, which they share with the tests
