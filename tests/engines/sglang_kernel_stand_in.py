"""Is copied into the place of `sgl_kernel`, SGLang's compiled GPU kernels, which a CPU imports and never calls.

Every submodule and every name in it can be imported, and a name raises when it is called.
"""

import sys
from importlib.machinery import ModuleSpec


class Absent(type):
    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is a compiled kernel, which this environment lacks")

    def __getattr__(cls, name):
        return _absent(cls.__name__, name)


class Submodules:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: _absent(module.__name__, name)


def _absent(owner, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Absent(f"{owner}.{name}", (), {})


def __getattr__(name):
    return _absent(__name__, name)


sys.meta_path.append(Submodules())
