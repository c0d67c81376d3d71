"""How ops become our kernels, one file a family. An op that is not here still compiles, through tinygrad."""
import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
