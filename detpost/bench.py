"""Running one input on every available engine."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from detpost import kernels, pipeline, workloads
from detpost.engines import choice
from detpost.engines.contract import Engine
from detpost.engines.cpu import CpuEngine
from detpost.errors import EngineError
from detpost.io import arrow
from detpost.report import Report
from detpost.settings import Settings
from detpost.sources import layout, opening
from detpost.sources.arrays import ArraySource
from detpost.sources.base import Source
from detpost.sources.files import DumpFile
from detpost.threads import available_cores


def compare_engines(inputs: list[str], named: dict[str, str], settings: Settings, repeat: int) -> dict[str, Any]:
    threads = settings.threads or available_cores()
    settings = dataclasses.replace(settings, emit="detections")
    engines: list[Engine] = [CpuEngine(threads)]
    about = {"cpu": f"{threads} threads, {kernels.BUILD} kernels"}
    try:
        engines.append(gpu := choice.open_gpu())
        about["gpu"] = f"{gpu.card}, started in {gpu.seconds.pop('gpu_start'):.2f} s"
    except EngineError as error:
        about["gpu"] = f"not available: {error}"

    def own_input() -> Source:
        return opening.open_source(inputs, named, settings, threads)[0]

    jobs: dict[str, Callable[[], Source]] = {" ".join([*inputs, *named.values()]): own_input}
    if not inputs and not named:
        dumps = {name: layout.separate(arrays, name, settings) for name, arrays in workloads.built_in().items()}
        jobs = {
            name: partial(ArraySource, [DumpFile(name, partial(dumps.__getitem__, name))], settings, threads)
            for name in dumps
        }
    runs = []
    for name, open_source in jobs.items():
        kept = []
        for engine in engines:
            # The checked run also warms the caches and compiles the kernels, so it is not timed.
            kept.append(_fingerprint(open_source(), engine, threads))
            timed = [_timed(open_source(), engine, threads) for _ in range(repeat)]
            best = min(timed, key=lambda run: run["seconds"]["total"])
            same = kept[-1] == kept[0] if len(kept) > 1 else None
            runs.append({"workload": name, "engine": engine.name, **best, "same_rows": same})
    return {"engines": about, "runs": runs}


def _timed(source: Source, engine: Engine, threads: int) -> dict[str, Any]:
    report = Report()
    engine.seconds = dict.fromkeys(engine.seconds, 0.0)
    with pipeline.running(source, engine, threads, report) as pieces:
        deque(pieces, maxlen=0)
    # A GPU's `suppress` includes the time that threads wait for their turn on it.
    seconds = report.all_seconds(engine) | {"engine": sum(engine.seconds.values()) or report.seconds["suppress"]}
    return {"candidates": report.counts["candidates"], "kept": report.counts["kept"], "seconds": seconds}


def _fingerprint(source: Source, engine: Engine, threads: int) -> bytes:
    digest = hashlib.sha256()
    with pipeline.running(source, engine, threads, Report()) as pieces:
        for piece in pieces:
            for batch in arrow.to_table(piece).to_batches():
                digest.update(batch.serialize())
    return digest.digest()
