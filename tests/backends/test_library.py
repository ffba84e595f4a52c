"""Loading the extension, which needs no GPU."""

import ctypes
from enum import IntEnum

import pytest

from trt_sampler import backends, layout
from trt_sampler.backends import cuda as native


def test_the_library_loads_and_agrees_with_the_layout():
    assert "sm_" in backends.load_extension().architectures


@pytest.mark.parametrize("contents", [None, b"not a library"], ids=["missing", "damaged"])
def test_a_library_that_does_not_load_names_the_fix(tmp_path, contents):
    path = tmp_path / native.LIBRARY.name
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(RuntimeError, match=r"did not load.*pip install"):
        native.Extension(path)


def test_a_library_with_another_header_is_refused(monkeypatch):
    fields = (*layout.Header._fields_, ("newer", ctypes.c_int32))
    monkeypatch.setattr(native, "Header", type("Header", (ctypes.Structure,), {"_fields_": fields}))
    with pytest.raises(RuntimeError, match=r"another version: its Header differs.*pip install"):
        native.Extension(native.LIBRARY)


def test_a_library_with_other_enums_is_refused(monkeypatch):
    monkeypatch.setattr(layout, "Mode", IntEnum("Mode", [mode.name for mode in layout.Mode]))
    with pytest.raises(RuntimeError, match=r"another version: its Mode differs.*pip install"):
        native.Extension(native.LIBRARY)


@pytest.mark.parametrize("name", native._CONSTANTS)
def test_a_library_with_another_constant_is_refused(monkeypatch, name):
    monkeypatch.setitem(native._CONSTANTS, name, 12345)
    with pytest.raises(RuntimeError, match=rf"another version: its {name} differs.*pip install"):
        native.Extension(native.LIBRARY)
