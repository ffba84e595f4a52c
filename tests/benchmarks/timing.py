"""Times a call on the device. On the CPU, which serves for dry runs, it times one call by the clock."""

import statistics
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from timeit import timeit

import torch

MOST_CALLS = 16  # in one graph, so that the graph's own launch hardly counts
ROUND_MICROSECONDS = 1500  # slow calls get fewer to a round
ROUNDS = 5
CALLS_BEHIND, ROUNDS_BEHIND = 8, 9
HEAD_START_CYCLES = 2_000_000


class Timer:
    """Makes a stream of its own the current one. Calls share one input, so small batches are L2-warm."""

    def __init__(self, device):
        self._on_gpu = torch.device(device).type == "cuda"
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())
            self.release()

    def release(self):
        """Frees the graphs' memory. They share one pool, which lives as long as its first graph."""
        if self._on_gpu:
            self._first_graph = None
            torch.cuda.empty_cache()
            self._pool = torch.cuda.graph_pool_handle()
            self._first_graph = self._capture(lambda: torch.zeros(1, device="cuda"), 1)

    @contextmanager
    def guard(self, errors, name, where):
        """Notes a failure under `name`, and goes on. Raises RuntimeError only once the CUDA context is lost."""
        try:
            yield
        except Exception as error:
            errors[name] = describe(error)
            try:
                self.release()  # a failed capture spoils its pool
            except RuntimeError as lost:
                raise RuntimeError(f"{where}: {name} left the GPU unusable: {describe(error)}") from lost

    def trim(self):
        """Releases memory only when it is getting short, since allocating it again is slow."""
        if self._on_gpu and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 2:
            self.release()

    def microseconds(self, call, mode="graph", reset=lambda: None, calls=None):
        """The median time of a call. An eager call costs the host's time or the device's, whichever is more.

        `reset` runs before the timed calls, of which there are at most MOST_CALLS * (ROUNDS + 1).
        """
        call()
        if not self._on_gpu:
            reset()
            start = time.perf_counter()
            call()
            return (time.perf_counter() - start) * 1e6
        # Of two trials, since a stall of the host in one would leave a quick call alone in its graph.
        calls = calls or max(1, min(MOST_CALLS, int(ROUND_MICROSECONDS / min(time_rounds(call, 2)))))
        if mode == "graph":
            run = self._capture(call, calls).replay
        else:

            def run():
                for _ in range(calls):
                    call()

        reset()
        if mode == "graph":
            torch.cuda._sleep(HEAD_START_CYCLES)  # lets the host queue every round before the first starts
        else:
            torch.cuda.synchronize()
        run()
        return statistics.median(time_rounds(run, ROUNDS if calls > 1 else 3)) / calls

    def added_microseconds(self, before, call):
        """What `call` adds to `before` in a graph: the median difference, over rounds that take the two in turn."""

        def both():
            before()
            call()

        both()
        if not self._on_gpu:
            return self.microseconds(call)
        runs = [self.graph(each, CALLS_BEHIND) for each in (before, both)]
        times = self.rounds(runs * (1 + ROUNDS_BEHIND))[2:]
        differences = [whole - first for first, whole in zip(times[::2], times[1::2], strict=True)]
        return max(statistics.median(differences) / CALLS_BEHIND, 0.01)

    def graph(self, call, calls=1):
        """A function that replays so many calls. Its first replay is slower."""
        return self._capture(call, calls).replay if self._on_gpu else lambda: [call() for _ in range(calls)]

    def rounds(self, runs):
        """The microseconds of each of these functions, all queued before the first starts."""
        if not self._on_gpu:
            return [timeit(run, number=1) * 1e6 for run in runs]
        torch.cuda._sleep(HEAD_START_CYCLES)
        turns = iter(runs)
        return time_rounds(lambda: next(turns)(), len(runs))

    def _capture(self, call, calls):
        """`torch.cuda.graph` would also empty the allocator's cache, which takes longer than the timing."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        try:
            for _ in range(calls):
                call()
        except Exception:
            with suppress(RuntimeError):
                graph.capture_end()
            with suppress(RuntimeError):  # a capture that CUDA aborted leaves the allocator recording
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        graph.capture_end()
        return graph


def time_rounds(run, count):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return [max(start.elapsed_time(end) * 1e3, 1e-3) for start, end in pairwise(events)]


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
