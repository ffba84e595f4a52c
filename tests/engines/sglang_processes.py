"""Runs SGLang in processes that listen on loopback only, and in which the plug-in counts as installed."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.engines.wheels import ROOT, add_plug_in


@contextlib.contextmanager
def running(arguments, folder, environment=None, **options):
    """Runs Python in `folder`, and at the end kills it with all that it has started. `options` go to Popen."""
    add_plug_in(folder)
    inherited = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    settings = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",  # a TCP store listens on every interface
    }
    env = {**os.environ, **settings, **(environment or {})}
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
