"""Loading the extension.

It is a plain C library, so one build serves every Python and torch. It describes its own structs, enums and features,
and one that disagrees with Python is refused here, before it can misread a record or overrun a list.
"""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trt_sampler import features, layout
from trt_sampler.args import largest
from trt_sampler.backends.reference.noise import STRIP
from trt_sampler.common import constants
from trt_sampler.features.header import STOPS_IN_HEADER
from trt_sampler.step.columns import COLUMN_FORMAT, MAX_COLUMNS, FieldSource

LIBRARY = Path(__file__).with_name("libtrt_sampler.so")
DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
CONSTANTS = {
    "kBfloat16": DTYPES[torch.bfloat16],
    "kFloat16": DTYPES[torch.float16],
    "kFloat32": DTYPES[torch.float32],
    "kPadToken": constants.BEAM_SEARCH_PAD_TOKEN,
    "kStrip": STRIP,
    "kListCapacity": constants.MAX_SORTED,
    "kColdest": constants.GREEDY_TEMPERATURE_THRESHOLD,
    "kHottest": constants.MAX_TEMPERATURE,
    "kMaxNodes": 1 + largest("max_draft_len"),
    "kMaxBeams": largest("max_beam_width"),
    "kMaxColumns": MAX_COLUMNS,
    "kStopsInHeader": STOPS_IN_HEADER,
    "kWatermarkMemory": constants.WATERMARK_MEMORY,
}
_REBUILD = "Reinstall with `pip install --force-reinstall --no-deps .` in the source tree."
# Values of cudaError_t.
_OLD_DRIVER = (35, 222)  # an insufficient driver; PTX from a newer toolkit
_NO_CODE_FOR_GPU = (98, 209)  # an invalid device function; no kernel image

Description = dict[str, list[tuple[str, ...]]]


class Extension:
    """The loaded library. Loading needs no GPU. Its calls return a cudaError_t, which `explain` puts into words.

    Call: the struct that a launch takes. A field of a nested struct is named as in `logits_data`.
    """

    def __init__(self, path: Path) -> None:
        try:
            # Calls release the GIL: one can block behind a callback in the stream that is written in Python.
            self._library = library = ctypes.CDLL(str(path))
        except OSError as error:
            raise RuntimeError(f"the CUDA extension did not load: {error}. {_REBUILD}") from error
        self.path = path
        library.trt_sampler_describe.restype = ctypes.c_char_p
        described: Description = {}
        for line in library.trt_sampler_describe().decode().splitlines():
            group, *fields = line.split()
            described.setdefault(group, []).append(tuple(fields))
        _check_agreement(described)
        self.architectures = ", ".join(f"sm_{arch}" for arch in described["Architectures"][0])
        self.Call = _call_struct(described["Call"])

        address, number = ctypes.c_void_p, ctypes.c_int
        self.configure, self.launch = library.trt_sampler_configure, library.trt_sampler_launch
        self.configure.argtypes = self.launch.argtypes = [address]
        self.trace_beams, self.post = library.trt_sampler_trace_beams, library.trt_sampler_post
        self.trace_beams.argtypes = [address, address, number, number]
        self.count_tokens = self.function("trt_sampler_count_tokens", address, address, number, number)
        self.post.argtypes = [number, address, address, address, address, ctypes.c_size_t]
        library.trt_sampler_error_text.restype = ctypes.c_char_p

    def function(self, name: str, *argtypes: Any) -> Any:
        """One of the library's other calls."""
        function = getattr(self._library, name)
        function.argtypes = argtypes
        return function

    def explain(self, error: int) -> str:
        """CUDA's words for an error, and the fix where there is one."""
        text = f"{self._library.trt_sampler_error_text(error).decode()}."
        if error in _OLD_DRIVER:
            driver, runtime = ctypes.c_int(), ctypes.c_int()
            self._library.trt_sampler_versions(ctypes.byref(driver), ctypes.byref(runtime))
            has, needs = (f"{version.value // 1000}.{version.value % 1000 // 10}" for version in (driver, runtime))
            return (
                f"{text} It was built with CUDA {needs}, and the driver supports CUDA {has}. "
                f"Update the driver, or point CUDA_HOME at a toolkit that it supports. {_REBUILD}"
            )
        if error in _NO_CODE_FOR_GPU:
            return f"{text} It was built for {self.architectures}; TRT_SAMPLER_CUDA_ARCHS sets that at install time."
        return text


@cache
def load_extension() -> Extension:
    """Raises RuntimeError, with the fix, where the library is missing or stale."""
    return Extension(LIBRARY)


def _call_struct(described: list[tuple[str, ...]]) -> Any:
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, offset, size, is_float in described:
        if int(offset) > end:
            fields.append((f"before_{name}", ctypes.c_char * (int(offset) - end)))
        number = ctypes.c_float if int(is_float) else ctypes.c_int64 if int(size) == 8 else ctypes.c_int32
        fields.append((name, ctypes.c_char_p if name == "columns" else number))
        end = int(offset) + int(size)
    return type("Call", (ctypes.Structure,), {"_fields_": fields})


def _check_agreement(described: Description) -> None:
    def texts(*values: Any) -> tuple[str, ...]:
        return tuple(str(value if isinstance(value, str) else int(value)) for value in values)

    expected: dict[str, object] = {
        "Feature": [
            texts(each.name, each.flag, each.stage is features.Stage.FILTER, each.suits_shards, each.from_tensors)
            for each in features.FEATURES
            if each.flag
        ],
        "Header": [
            texts(name, getattr(features.Header, name).offset, ctypes.sizeof(kind), kind is ctypes.c_float)
            for name, kind in features.FIELD_TYPES.items()
        ],
        "FieldSource": [
            texts(name, struct.calcsize(COLUMN_FORMAT[:at]), struct.calcsize(COLUMN_FORMAT[at]), False)
            for at, name in enumerate(FieldSource._fields)
        ],
        **CONSTANTS,
    }
    found: dict[str, object] = {**described, **{name: float(value) for name, value in described.get("Constant", ())}}
    for enum in described.keys() - {"Architectures", "Call", "Constant", *expected}:
        expected[enum] = [texts(member.name, member.value) for member in getattr(layout, enum, ())]
    for group, value in expected.items():
        if found.get(group) != value:
            raise RuntimeError(f"the CUDA extension is from another version: its {group} differs. {_REBUILD}")
