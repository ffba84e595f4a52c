"""Alternates SGLang's own sampler and ours in one running engine.

SGLang applies penalties before either sampler, so they count only towards the tokens a second.
"""

import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.benchmarks import in_engine
from tests.benchmarks.in_engine import FILTERS, PENALTIES
from tests.engines import sglang_probe
from tests.engines.sglang_probe import SIDES
from tests.engines.sglang_processes import GROUP, running
from tests.engines.sglang_replay import REQUEST, replayed
from tests.engines.wheels import add_entry_point

# For each: more settings of every request, more of the first one, and more arguments of `generate`.
WORKLOADS = {
    "top-k-top-p": ({}, {}, {}),
    "one-seeded": ({}, {"sampling_seed": 1}, {}),
    "penalties-logprobs": (PENALTIES, {}, {"return_logprob": True, "top_logprobs_num": 5}),
}
ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "sampling_backend": "trt_sampler",
    "max_total_tokens": 131_072,
}


def main(argv=None):
    options = in_engine.parse_options(__doc__, WORKLOADS, argv)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder, options)
        with running(["-c", "from tests.benchmarks.in_sglang import drive; drive()"], folder) as process:
            try:
                return process.wait(min(options.started + options.budget - time.time(), 1e6))
            except subprocess.TimeoutExpired:
                print(f"the budget of {options.budget:g} s ended before the last result", file=sys.stderr)
                return 1


def prepare(folder, options):
    in_engine.save_model(folder, options)
    (folder / "options.pickle").write_bytes(pickle.dumps(options))
    torch.save(in_engine.realistic_logits(options, max(options.batches)), folder / sglang_probe.LOGITS_FILE)
    add_entry_point(folder, GROUP, "probe", f"{sglang_probe.__name__}:register")


def drive():
    """Runs in the folder that `prepare` has filled."""
    from sglang import Engine

    options = pickle.loads(Path("options.pickle").read_bytes())
    board = sglang_probe.open_board("w+")
    with Engine(**engine_arguments(options)) as engine, (options.out / "sglang.jsonl").open("w") as results:
        check_who_draws(engine, board)
        print(in_engine.HEADING)
        for workload in options.workloads:
            for batch in options.batches:
                in_engine.report(results, options, workload, batch, measure(engine, board, options, workload, batch))


def engine_arguments(options):
    for_device = {
        "cuda": {
            "attention_backend": "triton",
            "disable_flashinfer_autotune": True,
            "cuda_graph_bs_decode": sorted(options.batches),
            "disable_prefill_cuda_graph": True,
        },
        "cpu": {"device": "cpu", "attention_backend": "torch_native"},
    }
    sizes = {"model_path": str(Path.cwd()), "max_running_requests": max(options.batches)}
    sizes["context_length"] = max(2048, 2 * (options.prompt_length + options.tokens))
    return ENGINE | sizes | for_device[options.device] | options.engine


def check_who_draws(engine, board):
    board["side"] = SIDES.index("ours")
    reply = engine.generate(input_ids=[1, 2, 3], **REQUEST)
    if reply["output_ids"] != replayed(reply):
        raise SystemExit(f"The engine gave {reply['output_ids']}, and trt_sampler draws {replayed(reply)}.")
    print(f"Its {len(reply['output_ids'])} seeded tokens are those of trt_sampler's reference.")


def measure(engine, board, options, workload, batch):
    of_all, of_first, arguments = WORKLOADS[workload]
    prompts = in_engine.prompts(options, batch)
    settings = [FILTERS | of_all | {"max_new_tokens": options.tokens, "ignore_eos": True} for _ in prompts]
    settings[0] |= of_first

    def generate(side, profiles):
        board["side"], board["batch"], board["steps"], board["profiles"] = SIDES.index(side), batch, 0, profiles
        start = time.perf_counter()
        replies = engine.generate(input_ids=prompts, sampling_params=settings, **arguments)
        rate = sum(len(reply["output_ids"]) for reply in replies) / (time.perf_counter() - start)
        return rate, board["host_us"][: board["steps"]].tolist(), None if board["profiles"] else float(board["gpu_us"])

    return in_engine.alternate(SIDES, options.rounds, generate)


if __name__ == "__main__":
    sys.exit(main())
