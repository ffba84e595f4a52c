"""SGLang with and without trt_sampler, on the recorded logits of a real target and drafter. Writes sglang.jsonl.

step:   the host's and the GPU's time for a plain step, from the model's logits to counted tokens.
verify: the same for verifying 3 drafts.
rate:   tokens a second and a step with 3 drafts.

"stock" is SGLang as it comes, and "best" is SGLang with rejection sampling and the block rule.
The models have dummy weights, and the shape of Llama 3.2 1B, or for `rate` of Llama 3.1 8B. Each way is an engine of
its own. They start together, and take turns. It exits with 1 if a way fails.
"""

import contextlib
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import geometric_mean

import torch

from tests.benchmarks import in_engine, pairs, sglang_probe
from tests.benchmarks.in_engine import FILTERS, LLAMA_1B, LLAMA_8B, PENALTIES, sizes_of
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.speculation import SAMPLED
from tests.engines.sglang_processes import DEVICE_OPTIONS, ON_CPU, started
from tests.engines.wheels import add_entry_points

# For each: more settings of every request, more of the first one, and more arguments of `generate`.
WORKLOADS = {
    "top-k-top-p": ({}, {}, {}),
    "one-seeded": ({}, {"sampling_seed": 1}, {}),
    "penalties-logprobs": (PENALTIES, {}, {"return_logprob": True, "top_logprobs_num": 5}),
}
WAYS = {
    "stock": {},
    "best": {"speculative_use_rejection_sampling": True, "speculative_use_block_verification": not ON_CPU},
    "ours": {"sampling_backend": "trt_sampler"},
}
EAGLE = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "head", "speculative_num_steps": 3}
EAGLE |= {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4, "speculative_draft_load_format": "dummy"}
# For each part: the model, its batches, and each request's tokens.
PARTS = {
    "step": (LLAMA_1B, (1, 32, 256), 64),
    "verify": (LLAMA_1B, (1, 32, 256), 96),
    "rate": (LLAMA_8B, (1, 32, 128), 192),
}
_DRY_RUN = (512, 128, 128, 1, 2, 2), (2,), 9
_LEAST_REQUESTS = 4  # of a cell of `rate`, in rounds if its batch is smaller
_ROOM_FOR_ALL = 120e9  # bytes of the GPU. With fewer, the large models start after the small ones have ended
_PATIENCE = 400  # seconds for an engine's answer. A first import can take minutes


class Failed(Exception):
    pass


def requests_of(part):
    if part == "rate":
        return {name: (settings, {}, {}) for name, settings in SAMPLED.items()}
    names = WORKLOADS if part == "step" else ["top-k-top-p"]
    return {name: (FILTERS | WORKLOADS[name][0], *WORKLOADS[name][1:]) for name in names}


def serve(pipe, part, way, options):
    """Answers each (request, batch, whether to profile) with what `in_engine.alternate` wants, and tokens a step."""
    from sglang.srt.entrypoints.engine import Engine

    shape, batches, tokens = PARTS[part] if options.device == "cuda" else _DRY_RUN
    config = dict(sizes_of(shape), model_type="llama", dtype="bfloat16", tie_word_embeddings=False)
    for name, kind, layers in (("target", "LlamaForCausalLM", shape[3]), ("head", "LlamaForCausalLMEagle", 1)):
        Path(name).mkdir()
        Path(name, "config.json").write_text(
            json.dumps(config | {"architectures": [kind], "num_hidden_layers": layers})
        )
    sglang_probe.PAIRS.symlink_to(options.pairs)
    add_entry_points(".", "probe", {"sglang.srt.plugins": {"probe": f"{sglang_probe.__name__}:register"}})
    board, places = sglang_probe.open_board("w+"), min(len(torch.load(options.pairs)["target"][0]), shape[0])
    arguments = {"model_path": "target", "load_format": "dummy", "skip_tokenizer_init": True, "grammar_backend": "none"}
    arguments |= {"max_running_requests": batches[-1], "max_total_tokens": max(batches[-1] * (tokens + 32), 2048)}
    arguments["cuda_graph_bs_decode"] = [size for size in (1, 8, 32, 64, 128, 256) if size <= batches[-1]]

    def generate(name, batch, profiles=False, length=tokens):
        of_all, of_first, more = requests_of(part)[name]
        settings = [of_all | {"max_new_tokens": length, "ignore_eos": True} for _ in range(batch)]
        settings[0] |= of_first if options.device == "cuda" else {}  # SGLang's seeded draw needs a compiled kernel
        rounds = -(-_LEAST_REQUESTS // batch) if part == "rate" and length == tokens else 1
        prompts = [[places * row // (batch * rounds), 6, 7, 8] for row in range(batch * rounds)]
        board["batch"], board["steps"], board["profiles"], start, replies = batch, 0, profiles, time.perf_counter(), []
        for first in range(rounds):
            replies += engine.generate(input_ids=prompts[first::rounds], sampling_params=settings, **more)
        seconds, total = time.perf_counter() - start, sum(len(reply["output_ids"]) for reply in replies)
        assert total == length * len(prompts), "some requests ended early"
        steps = sum(reply["meta_info"].get("spec_verify_ct", length - 1) for reply in replies)
        gpu_us = None if board["profiles"] else float(board["gpu_us"])
        return total / seconds, board["host_us"][: board["steps"]].tolist(), gpu_us, (total - len(replies)) / steps

    try:
        with Engine(**DEVICE_OPTIONS | arguments | ({} if part == "step" else EAGLE) | WAYS[way]) as engine:
            assert ("trt_sampler is active" in Path("log").read_text()) == (way == "ours")
            for name in requests_of(part):
                for batch in batches:
                    generate(name, batch, length=min(12, tokens - 1))  # compiles
            pipe.send(())
            while True:
                pipe.send(generate(*pipe.recv()))
    except Exception:
        traceback.print_exc()


def start(stack, part, way, options):
    """Gives a function that asks the engine, or with no question waits until it has started."""
    folder, (pipe, theirs) = Path(stack.enter_context(tempfile.TemporaryDirectory())), multiprocessing.Pipe()
    stack.callback(lambda: (options.out / f"sglang-{part}-{way}.log").write_text((folder / "log").read_text()))
    process = stack.enter_context(started(serve, folder, theirs, part, way, options))

    def ask(*question):
        if question:
            pipe.send(question)
        deadline = min(time.monotonic() + _PATIENCE, options.deadline)
        while not pipe.poll(0.2):
            if not process.is_alive() or time.monotonic() > deadline:
                raise Failed(f"{part}, {way} gave no answer. Its log ends:\n{(folder / 'log').read_text()[-1500:]}")
        return pipe.recv()

    return ask


def compare_times(part, engines, batches, options, file):
    print(f"\n{part}\n{in_engine.HEADING}")
    for name, batch in itertools.product(requests_of(part), batches):
        yields = {}

        def generate(way, profiles, cell=(name, batch), yields=yields):
            *figures, yields[way] = engines[way](*cell, profiles)
            return figures

        sides = in_engine.alternate(list(engines), options.rounds, generate)
        sides = {way: side | {"tokens_a_step": yields[way]} for way, side in sides.items()}
        in_engine.report(file, options, f"{part} {name}" if part == "verify" else name, batch, sides)


def compare_rates(part, engines, batches, options, file):
    print("\nTokens a second (a step), with 3 drafts")
    gains = {way: [] for way in engines if way != "ours"}
    for batch in batches[::-1]:
        for name in requests_of(part):
            cell = {way: ask(name, batch)[::3] for way, ask in engines.items()}
            figures = " | ".join(f"{way} {rate:,.0f} ({a_step:.2f})" for way, (rate, a_step) in cell.items())
            print(f"{name} | batch {batch} | {figures}", flush=True)
            print(json.dumps({"workload": name, "batch": batch, **cell}), file=file, flush=True)
            for way, found in gains.items():
                found.append(cell["ours"][0] / cell[way][0])
    for way, found in gains.items():
        print(f"ours over {way}: {geometric_mean(found):.3f}x as a geometric mean, and {min(found):.3f}x at least")


def run_together(parts, options, file):
    """Returns whether all went well. A part goes on without a way that has failed, if it can."""
    failures, begun = [], time.monotonic()

    @contextlib.contextmanager
    def noting_failure():
        try:
            yield
        except (Failed, SystemExit) as failure:
            failures.append(failure)
            print(failure, file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        ways = [(part, way) for part in parts for way in WAYS if way != "best" or part != "step"]
        starting, ready = {key: start(stack, *key, options) for key in ways}, {part: {} for part in parts}
        for (part, way), ask in starting.items():
            with noting_failure():
                ask()
                ready[part][way] = ask
        print(f"The engines started in {time.monotonic() - begun:.0f} s.", flush=True)
        for part, engines in ready.items():
            if "ours" in engines and len(engines) > 1:
                with noting_failure():
                    batches = (PARTS[part] if options.device == "cuda" else _DRY_RUN)[1]
                    (compare_rates if part == "rate" else compare_times)(part, engines, batches, options, file)
    return not failures


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--pairs", type=Path, default=pairs.PATH, help="the recording, which is made if it is missing")
    parser.add_argument("--rounds", type=int, default=2, help="of each way, for the times; 2 by default")
    options = parse(parser, argv)
    options.pairs, options.deadline = pairs.recorded(options.pairs).resolve(), time.monotonic() + options.budget
    groups = [options.parts]
    if options.device == "cuda" and torch.cuda.get_device_properties(0).total_memory < _ROOM_FOR_ALL:
        groups = [[part for part in options.parts if PARTS[part][0] is shape] for shape in (LLAMA_1B, LLAMA_8B)]
    with (options.out / "sglang.jsonl").open("w") as file:
        outcomes = [run_together(parts, options, file) for parts in groups if parts]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
