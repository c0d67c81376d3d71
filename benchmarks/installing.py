"""Installs this checkout into a folder as users get it: from a wheel, with its kernels built and with bytecode."""

import filecmp
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).absolute().parents[1]


def install(folder: Path) -> None:
    for stale in folder, CHECKOUT / "build/lib":  # setuptools would ship files that have since been deleted
        shutil.rmtree(stale, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, CHECKOUT]
    subprocess.run(command, stdout=sys.stderr, check=True)


def is_current(folder: Path) -> bool:
    """Whether the folder holds the sources that the checkout has now."""
    sources = _sources(CHECKOUT)
    return sources == _sources(folder) and all(filecmp.cmp(CHECKOUT / name, folder / name, False) for name in sources)


def _sources(root: Path) -> set[Path]:
    return {path.relative_to(root) for path in root.glob("onnxops/**/*") if path.suffix in (".py", ".c", ".h", ".json")}
