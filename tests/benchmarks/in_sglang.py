"""Alternates SGLang's own sampler and ours in one running engine, whose model has Llama 3.2 1B's shape.

The weights are dummies, so both samplers are given realistic logits in place of the model's. Host time is the median
over the steps that have the full batch. GPU time is that of a call among ten that were queued ahead. Tokens a second
are the median of the rounds, with their range. SGLang applies penalties before either sampler, so they count only
towards the tokens a second. A dry run has a tiny model, and gives the clock's time as the GPU's.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.rows import Rows
from tests.engines import sglang_probe
from tests.engines.sglang_probe import SIDES
from tests.engines.sglang_processes import GROUP, running
from tests.engines.sglang_replay import REQUEST, replayed
from tests.engines.wheels import add_entry_point

SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
# For each: more settings of every request, more of the first one, and more arguments of `generate`.
WORKLOADS = {
    "top-k-top-p": ({}, {}, {}),
    "one-seeded": ({}, {"sampling_seed": 1}, {}),
    "penalties-logprobs": (PENALTIES, {}, {"return_logprob": True, "top_logprobs_num": 5}),
}
PROMPT_LENGTH = 16
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"cuda": (128_256, 2048, 8192, 16, 32, 8), "cpu": (2048, 128, 128, 1, 2, 2)}
DEFAULTS = {
    "cuda": {"batches": [1, 32, 256], "tokens": 128, "rounds": 3},
    "cpu": {"batches": [1, 3], "tokens": 12, "rounds": 2},
}
ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "sampling_backend": "trt_sampler",
    "max_total_tokens": 131_072,
}
HEADING = (
    f"{'workload':<19}{'batch':>5}  {'sampler':<8}{'host us':>9}{'GPU us':>10}  {'tokens a second':<30}{'at s':>5}"
)


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--logits", type=Path, help="a file of real logits rows; generated ones by default")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--batches", nargs="+", type=int, help="1, 32 and 256 by default")
    parser.add_argument("--tokens", type=int, help="of each request; 128 by default")
    parser.add_argument("--rounds", type=int, help="of each sampler; 3 by default")
    parser.add_argument("--engine", type=json.loads, default={}, help="a JSON object of more arguments for the engine")
    options = parse(parser, argv)
    for name, default in DEFAULTS[options.device].items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    if min(*options.batches, options.tokens, options.rounds) < 1:
        parser.error("--batches, --tokens and --rounds must be at least 1")
    options.out, options.started = options.out.resolve(), time.time()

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
    config = LLAMA | dict(zip(SIZES, SHAPES[options.device], strict=True))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "options.pickle").write_bytes(pickle.dumps(options))
    logits = Rows(options.logits, config["vocab_size"], "cpu").logits("real", max(options.batches))
    torch.save(logits, folder / sglang_probe.LOGITS_FILE)
    add_entry_point(folder, GROUP, "probe", f"{sglang_probe.__name__}:register")


def drive():
    """Runs in the folder that `prepare` has filled."""
    from sglang import Engine

    options = pickle.loads(Path("options.pickle").read_bytes())
    board = sglang_probe.open_board("w+")
    with Engine(**engine_arguments(options)) as engine, (options.out / "sglang.jsonl").open("w") as results:
        machine = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
        print(f"The engine started on {machine} in {time.time() - options.started:.0f} s.")
        check_who_draws(engine, board)
        print(HEADING)
        for workload in options.workloads:
            for batch in options.batches:
                sides = measure(engine, board, options, workload, batch)
                report(workload, batch, sides, time.time() - options.started)
                print(json.dumps({"machine": machine, "workload": workload, "batch": batch, **sides}), file=results)
                results.flush()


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
    return ENGINE | sizes | for_device[options.device] | options.engine


def check_who_draws(engine, board):
    board["side"] = SIDES.index("ours")
    reply = engine.generate(input_ids=[1, 2, 3], **REQUEST)
    if reply["output_ids"] != replayed(reply):
        raise SystemExit(f"The engine gave {reply['output_ids']}, and trt_sampler draws {replayed(reply)}.")
    print(f"Its {len(reply['output_ids'])} seeded tokens are those of trt_sampler's reference.")


def measure(engine, board, options, workload, batch):
    of_all, of_first, arguments = WORKLOADS[workload]
    prompts = [[100 + row + index for index in range(PROMPT_LENGTH)] for row in range(batch)]

    def generate(side, length):
        settings = [SETTINGS | of_all | {"max_new_tokens": length} for _ in prompts]
        settings[0] |= of_first
        board["side"], board["batch"], board["steps"] = SIDES.index(side), batch, 0
        start = time.perf_counter()
        replies = engine.generate(input_ids=prompts, sampling_params=settings, **arguments)
        return sum(len(reply["output_ids"]) for reply in replies) / (time.perf_counter() - start)

    sides = {}
    for side in SIDES:  # this is the warm-up too
        board["wants_replay"] = True
        generate(side, options.tokens)
        if board["wants_replay"]:
            raise SystemExit(f"No step had all {batch} requests. Raise --tokens.")
        sides[side] = {"gpu_us": float(board["device_us"]), "gpu_waited": bool(board["device_waited"])}

    host, rates = {side: [] for side in SIDES}, {side: [] for side in SIDES}
    for index in range(options.rounds):
        for side in SIDES[:: -1 if index % 2 else 1]:
            rates[side].append(generate(side, options.tokens))
            host[side] += board["host_us"][: board["steps"]].tolist()
    return {side: {**sides[side], "host_us": median(host[side]), "tokens_a_second": rates[side]} for side in SIDES}


def report(workload, batch, sides, seconds):
    for side, result in sides.items():
        rates = result["tokens_a_second"]
        gpu = f"{'<' * result['gpu_waited']}{result['gpu_us']:.1f}"
        rate = f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"{workload:<19}{batch:>5}  {side:<8}{result['host_us']:>9.1f}{gpu:>10}  {rate:<30}{seconds:>5.0f}")
    stock, ours = sides["stock"], sides["ours"]
    host, gpu = (stock[name] / ours[name] for name in ("host_us", "gpu_us"))
    rate = median(ours["tokens_a_second"]) / median(stock["tokens_a_second"])
    print(f"{'':<26}{'gain':<8}{host:>8.1f}x{gpu:>9.1f}x  {rate:.3f}x")


if __name__ == "__main__":
    sys.exit(main())
