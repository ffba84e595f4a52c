"""Runs SGLang in processes that listen on loopback only, and in which the plug-in counts as installed."""

import contextlib
import multiprocessing
import os
import signal
import sys

from tests.engines.wheels import ROOT, add_plug_in

ON_CPU = "SGLANG_USE_CPU_ENGINE" in os.environ
# For an engine that runs beside others, with no compiled attention kernel. On a CPU that suits only dummy models.
DEVICE_OPTIONS = {"log_level": "info", "sleep_on_idle": True, "mem_fraction_static": 0.97} | (
    {"device": "cpu", "prefill_attention_backend": "intel_amx", "decode_attention_backend": "intel_amx"}
    if ON_CPU
    else {"attention_backend": "triton", "disable_prefill_cuda_graph": True, "disable_flashinfer_autotune": True}
)
_EAGLE = "sglang.srt.speculative.eagle_worker_v2"


def environment_for(folder):
    add_plug_in(folder)
    inherited = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",  # a TCP store listens on every interface
    }


@contextlib.contextmanager
def started(function, folder, *args, ranks=1):
    """Calls a function that starts an engine, in a process whose output goes to `folder / "log"`.

    Each of an engine's processes takes long to import SGLang. Without a GPU they are forked instead, from a server
    that has done so. This process will not do, since other tests leave SGLang's threads and hooks in it.
    """
    context = multiprocessing.get_context("forkserver" if ON_CPU else "spawn")
    context.set_forkserver_preload(["flashinfer", "xgrammar", "sglang.srt.entrypoints.http_server", _EAGLE])
    process = context.Process(target=_call, args=(function, folder, args, ranks))
    (folder / "log").touch()
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _call(function, folder, args, ranks):
    os.setsid()
    os.environ.update(environment_for(folder))
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.stdout = sys.stderr = (folder / "log").open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    if ON_CPU:
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("01"[:ranks])  # or it wants a NUMA node for each rank
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    function(*args)
