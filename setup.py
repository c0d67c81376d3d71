"""Compiles the common kernels into the package. setup.cfg has the rest."""

import platform
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        folder = [] if self.editable_mode else [Path(self.build_lib, "onnxops/runtime/prebuilt").absolute()]
        if subprocess.run([sys.executable, "-m", "onnxops.compiler.prebuild", *folder]).returncode:
            self.warn("the kernels were not built ahead, so each will be compiled when it is first needed")


class WithMachineCode(Distribution):
    def has_ext_modules(self):
        return True


class WheelForThisSystem(bdist_wheel):
    """The kernels are for one system and one kind of CPU, and for any Python."""

    def get_tag(self):
        if sys.platform == "darwin":  # Python itself may be for both kinds of Mac, and for older systems
            return "py3", "none", f"macosx_11_0_{platform.machine()}"
        return "py3", "none", super().get_tag()[2]


setup(distclass=WithMachineCode, cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForThisSystem})
