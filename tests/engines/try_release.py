"""Tries a plug-in in a release of its engine, on a CPU, and lists what that release changed.

It unpacks the release under build/, lists the names that bear on sampling and are new or gone, says whether the plug-in
starts there, and then runs the engine's tests.
"""

import argparse
import importlib
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.engines.wheels import ROOT, newest_release
from trt_sampler.integrations.plug_in import SGLANG, VLLM, UnsupportedEngine

ENGINES = {engine.distribution: engine for engine in (VLLM, SGLANG)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("release", nargs="?", help="by default the newest on the package index")
    parser.add_argument("--no-tests", action="store_true", help="stop after the list and the start")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)  # the engine is on the path
    options = parser.parse_args()
    name = options.engine
    if options.inside:
        return report(ENGINES[name])

    release = options.release or newest_release(name)
    folder, python = ROOT / "build" / f"{name}-{release}", shlex.quote(sys.executable)
    if not (folder / "env.sh").exists():
        importlib.import_module(f"tests.engines.{name}_environment").build(folder, release)
    steps = [f". {shlex.quote(str(folder / 'env.sh'))}", f"{python} -m {__spec__.name} {name} --inside"]
    if not options.no_tests:
        steps.append(f"{python} -m pytest -q --disable-warnings tests/engines/test_{name}*.py")
    return subprocess.run(["bash", "-c", " && ".join(steps)], cwd=ROOT).returncode


def report(engine):
    known = engine.known(importlib.import_module(f"trt_sampler.integrations.{engine.distribution}.known").NAMES)
    with tempfile.TemporaryDirectory() as folder:
        survey, refusal = (try_vllm if engine is VLLM else try_sglang)(Path(folder))
    print(f"\n{engine.name} {engine.installed_version()}, against {' and '.join(engine.releases)}:")
    changes = [f"new   {name}{' (in use)' * in_use}" for name, in_use in survey.items() if name not in known]
    changes += [f"gone  {name}" for name in known - survey.keys()]
    print("\n".join(sorted(changes)) or "No name that bears on sampling has changed.")
    print(refusal or "The plug-in starts.")
    return 1 if refusal else 0


def try_vllm(folder):
    from tests.engines import vllm_engines
    from trt_sampler.integrations import vllm as plug_in
    from trt_sampler.integrations.vllm import known

    options = vllm_engines.EVERY_STATE | {"worker_cls": "vllm.v1.worker.gpu_worker.Worker"}
    model = vllm_engines.save_toy_model(folder)
    with vllm_engines.running(model, **options, speculative_config=vllm_engines.drafter(model)) as llm:
        worker = vllm_engines.worker_of(llm)
        return known.survey(worker.model_runner, worker.vllm_config), refusal_of(lambda: plug_in.install(worker))


def try_sglang(folder):
    from tests.engines.sglang_in_process import installed, scheduler_process

    # isort: split
    from sglang.srt.layers.sampler import Sampler
    from sglang.srt.runtime_context import get_context
    from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool

    from trt_sampler.integrations.sglang import interfaces, known

    with scheduler_process(folder) as start:
        start(sampling_backend=None)
        survey = known.survey_settings(get_context().server_args)
        survey |= known.survey_sampler(Sampler(), SamplingParamsPool(2, 2, "cpu"))
        steps = (lambda: start(speculative_algorithm="NGRAM"), installed, interfaces.DRAFTING.require)
        return survey, refusal_of(lambda: [step() for step in steps])


def refusal_of(start):
    try:
        start()
    except UnsupportedEngine as error:
        return error
    return None


if __name__ == "__main__":
    sys.exit(main())
