"""Compiles the common kernels into the package. setup.cfg has the rest."""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        folder = [] if self.editable_mode else [Path(self.build_lib, "onnxops/engine/cpu/prebuilt").absolute()]
        if subprocess.run([sys.executable, "-m", "onnxops.engine.cpu.prebuild", *folder]).returncode:
            self.warn("the kernels were not built ahead, so each will be compiled when it is first needed")


setup(cmdclass={"build_py": BuildWithKernels})
