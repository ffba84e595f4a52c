"""Is copied into the place of `sgl_kernel`, SGLang's compiled kernels.

Every submodule and every name in it can be imported. A name raises when it is called, but for those that speculation
needs on a CPU. The kernels for trees are SGLang's own Triton versions, interpreted.
"""

import sys
from importlib.machinery import ModuleSpec

import torch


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


def build_tree_kernel_efficient_cpu(*args):
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*args)


def verify_tree_greedy_cpu(**tensors):
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(*tensors.values())


def assign_extend_cache_locs_cpu(slots, table, starts, ends, out, _):
    places = torch.cat([table[slot, start:end] for slot, start, end in zip(slots, starts, ends, strict=True)])
    out[: len(places)] = places


def assign_draft_cache_locs_contiguous_cpu(slots, table, lengths, out, width, branches, steps):
    assign_extend_cache_locs_cpu(slots, table, lengths, lengths + branches * steps, out, width)


def assign_req_to_token_pool_cpu(slots, table, starts, ends, places, _):
    for slot, start, end, part in zip(slots, starts, ends, places.split((ends - starts).tolist()), strict=True):
        table[slot, start:end] = part


def fill_bonus_tokens_cpu(tokens, counts, out, width):
    out[:] = tokens.view(-1, width)[torch.arange(len(counts)), counts - 1]


# Only models whose context does not matter speculate on a CPU, so these need not keep one.
def _nothing(*_):
    return None


build_draft_decode_metadata_cpu = copy_all_layer_kv_cache_cpu = fill_accept_out_cache_loc_cpu = _nothing
torch.ops.sgl_kernel.decode_attention_cpu = lambda *args: args[5].zero_()
torch.ops.sgl_kernel.extend_attention_cpu = lambda *args: args[3].zero_()
