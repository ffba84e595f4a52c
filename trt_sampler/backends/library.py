"""Loading the extension.

Its functions have the C ABI of TVM's FFI, so one build serves every Python and torch. It describes its own structs,
enums and features, and one that disagrees with Python is refused here, before it can misread a record.
"""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trt_sampler import features, layout
from trt_sampler.args import largest
from trt_sampler.common import constants
from trt_sampler.features.header import STOPS_IN_HEADER
from trt_sampler.step.columns import COLUMN_FORMAT, MAX_COLUMNS, FieldSource

LIBRARY = Path(__file__).with_name("libtrt_sampler.so")
DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
RULE_PROPERTIES = 10  # how many kinds of rule `backends.launcher` makes
CONSTANTS = {
    "kRuleProperties": RULE_PROPERTIES,
    "kBfloat16": DTYPES[torch.bfloat16],
    "kFloat16": DTYPES[torch.float16],
    "kFloat32": DTYPES[torch.float32],
    "kPadToken": constants.BEAM_SEARCH_PAD_TOKEN,
    "kStrip": constants.STRIP,
    "kListCapacity": constants.MAX_SORTED,
    "kColdest": constants.GREEDY_TEMPERATURE_THRESHOLD,
    "kHottest": constants.MAX_TEMPERATURE,
    "kMaxNodes": 1 + largest("max_draft_len"),
    "kMaxBeams": largest("max_beam_width"),
    "kMaxColumns": MAX_COLUMNS,
    "kStopsInHeader": STOPS_IN_HEADER,
    "kNumbersPerDraw": constants.NUMBERS_PER_DRAW,
    "kWatermarkMemory": constants.WATERMARK_MEMORY,
    "kProposalSize": constants.PROPOSAL_SIZE,
    "kCheckedProbs": constants.CHECKED_PROBS,
    "kProbsTolerance": constants.PROBS_TOLERANCE,
}
_REBUILD = "Reinstall with `pip install --force-reinstall --no-deps .` in the source tree."
# Values of cudaError_t.
_OLD_DRIVER = (35, 222)  # an insufficient driver; PTX from a newer toolkit
_NO_CODE_FOR_GPU = (98, 209)  # an invalid device function; no kernel image

Description = dict[str, list[tuple[str, ...]]]


class Extension:
    """The loaded library, whose functions cpp/host/binding.cu describes. Loading needs no GPU.

    Call, Guard: the structs that `launch` and `guard` take. A field of a nested struct is named as in `logits_data`.
    """

    def __init__(self, path: Path) -> None:
        import tvm_ffi

        try:
            # Calls release the GIL: one can block behind a callback in the stream that is written in Python.
            self._library = library = tvm_ffi.load_module(path)
            text = ctypes.string_at(library.describe()).decode()
        except (RuntimeError, AttributeError) as error:
            raise RuntimeError(f"the CUDA extension did not load: {error}. {_REBUILD}") from error
        self.path = path
        described: Description = {}
        for line in text.splitlines():
            group, *fields = line.split()
            described.setdefault(group, []).append(tuple(fields))
        _check_agreement(described)
        self.architectures = ", ".join(f"sm_{arch}" for arch in described["Architectures"][0])
        self._runtime_version = int(described["Runtime"][0][0])
        self.Call, self.Guard = _struct("Call", described), _struct("Guard", described)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def explain(self, error: int) -> str:
        """CUDA's words for an error, and the fix where there is one."""
        text = f"{ctypes.string_at(self.error_text(error)).decode()}."
        if error in _OLD_DRIVER:
            versions = self.driver_version(), self._runtime_version
            has, needs = (f"{version // 1000}.{version % 1000 // 10}" for version in versions)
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


def _struct(group: str, described: Description) -> Any:
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, offset, size, is_float in described[group]:
        if int(offset) > end:
            fields.append((f"before_{name}", ctypes.c_char * (int(offset) - end)))
        integer = {"4": ctypes.c_int32, "8": ctypes.c_int64}.get(size, ctypes.c_uint8 * int(size))
        fields.append((name, ctypes.c_float if int(is_float) else integer))
        end = int(offset) + int(size)
    return type(group, (ctypes.Structure,), {"_fields_": fields})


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
    for enum in described.keys() - {"Architectures", "Runtime", "Call", "Guard", "Constant", *expected}:
        expected[enum] = [texts(member.name, member.value) for member in getattr(layout, enum, ())]
    for group, value in expected.items():
        if found.get(group) != value:
            raise RuntimeError(f"the CUDA extension is from another version: its {group} differs. {_REBUILD}")
