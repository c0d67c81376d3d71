"""Found as `onnxruntime` by the children of a process that called `onnxops.ort.install()`."""

from onnxops.ort.standin import alias

alias()
