"""Choosing an engine. `auto` starts on the CPU, and moves only when the run's own timings say it will gain."""

import threading
from time import perf_counter
from typing import TYPE_CHECKING

from detpost.boxes import Array
from detpost.engines.contract import KEPT, Batch, Engine
from detpost.engines.cpu import CpuEngine
from detpost.errors import EngineError

if TYPE_CHECKING:
    from detpost.engines.gpu.engine import GpuEngine

# Estimates. `detpost bench --json` on a card gives the figures to replace them with.
GPU_START_SECONDS = 1.5
GPU_SECONDS_PER_CANDIDATE = 15e-9
GPU_SECONDS_PER_BATCH = 300e-6


def open_gpu() -> "GpuEngine":
    from detpost.engines.gpu.engine import GpuEngine

    return GpuEngine()


def choose(name: str, threads: int) -> Engine:
    return open_gpu() if name == "gpu" else CpuEngine(threads) if name == "cpu" else AutoEngine(threads)


class AutoEngine:
    """Both engines give the same verdicts, so it is safe to change between them at any batch."""

    def __init__(self, threads: int) -> None:
        self.name = "cpu"
        self.reason = "auto: too little suppression work to repay starting a GPU"
        self.seconds: dict[str, float] = {}
        self._threads, self._cpu = threads, CpuEngine(threads)
        self._gpu: Engine | None = None
        self._tried_gpu = self._trusts_gpu = False
        self._lock = threading.Lock()
        self._cpu_seconds, self._cpu_candidates, self._gpu_estimate = 0.0, 0, 0.0
        self._gpu_candidates = 0

    def suppress(self, batch: Batch, best_suppressor: bool = False) -> Array:
        if (gpu := self._gpu) is not None:
            try:
                verdicts = gpu.suppress(batch, best_suppressor)
            except EngineError as error:
                self._leave_gpu(f"the CPU finished the job after {error}")
            else:
                if self._trusts_gpu or self._agrees(batch, verdicts):
                    self._check_pace(len(verdicts))
                    return verdicts
                self._leave_gpu("the GPU's first batch differed from the CPU's, so the CPU did the whole job")
        started = perf_counter()
        verdicts = self._cpu.suppress(batch, best_suppressor)
        with self._lock:
            # Batches run side by side on the CPU, but one at a time on the GPU.
            self._cpu_seconds += (perf_counter() - started) / self._threads
            self._cpu_candidates += len(verdicts)
            self._gpu_estimate += GPU_SECONDS_PER_BATCH + GPU_SECONDS_PER_CANDIDATE * len(verdicts)
        return verdicts

    def review(self, share_done: float) -> None:
        """Starts the GPU if it would save twice its start-up on what is left. Other threads work meanwhile."""
        if self._tried_gpu or not 0 < share_done < 1 or self._cpu_seconds < 0.1:
            return
        saving = (self._cpu_seconds - self._gpu_estimate) * (1 - share_done) / share_done
        if saving < 2 * GPU_START_SECONDS:
            return
        self._tried_gpu = True
        try:
            gpu = open_gpu()
        except EngineError as error:
            self.reason = f"auto: a GPU might have saved {saving:.0f} s, but {error}"
        else:
            self.name, self.seconds, self._gpu = "gpu", gpu.seconds, gpu
            self.reason = f"auto: moved to the GPU at {share_done:.0%} of the input, to save about {saving:.0f} s"

    def _agrees(self, batch: Batch, verdicts: Array) -> bool:
        """Whether a new card and driver keep what the CPU keeps, as far as both went before their limits."""
        own = self._cpu.suppress(batch)
        agrees = not (((own == KEPT) & (verdicts >= 0)) | ((own >= 0) & (verdicts == KEPT))).any()
        self._trusts_gpu = agrees and bool((own >= 0).any())  # a batch with no overlaps shows nothing
        return agrees

    def _check_pace(self, candidates: int) -> None:
        with self._lock:
            self._gpu_candidates += candidates
            busy = sum(spent for stage, spent in self.seconds.items() if stage != "gpu_start")
            on_cpu = self._cpu_seconds / max(self._cpu_candidates, 1) * self._gpu_candidates
        if busy > on_cpu + GPU_START_SECONDS:
            self._leave_gpu("went back to the CPU, which proved faster")

    def _leave_gpu(self, why: str) -> None:
        self.name, self.reason, self._gpu = "cpu", f"auto: {why}", None
