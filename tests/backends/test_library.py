"""Loading the extension, which needs no GPU."""

import ctypes
import re
from enum import IntEnum

import pytest

from trt_sampler import backends, features, layout
from trt_sampler.backends import library


def refused(part):
    with pytest.raises(RuntimeError, match=rf"another version: its {part} differs.*pip install"):
        library.Extension(library.LIBRARY)


def test_the_library_loads_and_agrees_with_python():
    assert "sm_" in backends.load_extension().architectures


@pytest.mark.parametrize("contents", [None, b"not a library"], ids=["missing", "damaged"])
def test_a_library_that_does_not_load_names_the_fix(tmp_path, contents):
    path = tmp_path / library.LIBRARY.name
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(RuntimeError, match=r"did not load.*pip install"):
        library.Extension(path)


def test_a_parameter_of_another_type_is_refused(monkeypatch):
    monkeypatch.setitem(features.FIELD_TYPES, "min_p", ctypes.c_int32)
    refused("Header")


def test_a_feature_that_the_kernel_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(features, "FEATURES", (*features.FEATURES, type(features.NAMED["ngram"])("newer", 1 << 63)))
    refused("Feature")


def test_a_feature_with_other_traits_is_refused(monkeypatch):
    monkeypatch.setattr(features.NAMED["min_p"], "suits_shards", False)
    refused("Feature")


def test_other_enums_are_refused(monkeypatch):
    monkeypatch.setattr(layout, "Mode", IntEnum("Mode", [mode.name for mode in layout.Mode]))
    refused("Mode")


@pytest.mark.parametrize("name", library.CONSTANTS)
def test_another_constant_is_refused(monkeypatch, name):
    monkeypatch.setitem(library.CONSTANTS, name, 12345)
    refused(name)


@pytest.mark.parametrize(
    ("error", "fix", "not_the_fix"),
    [
        pytest.param(
            35, r"built with CUDA 1\d\.\d, and the driver supports CUDA \d+\.\d\. Update", "ARCHS", id="old driver"
        ),
        pytest.param(209, r"built for sm_\d+.*TRT_SAMPLER_CUDA_ARCHS", "driver", id="no code for the GPU"),
        pytest.param(2, "^out of memory.$", "ARCHS", id="another cause"),
    ],
)
def test_an_error_names_its_own_fix(error, fix, not_the_fix):
    text = backends.load_extension().explain(error)
    assert re.search(fix, text)
    assert not_the_fix not in text


def test_calls_release_the_gil():
    """A call can wait behind a callback in the stream, which needs the GIL if it is written in Python."""
    extension = backends.load_extension()
    assert all(call.release_gil for call in (extension.launch, extension.guard, extension.post))
