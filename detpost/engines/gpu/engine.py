"""The GPU engine for batches on the host: upload, decide, download."""

import threading
from time import perf_counter

import numpy as np

from detpost.boxes import Array
from detpost.engines.contract import Batch
from detpost.engines.gpu import device
from detpost.engines.gpu.suppress import decide


class GpuEngine:
    name = "gpu"

    def __init__(self) -> None:
        started = perf_counter()
        with device.reporting_failures():
            self.card = device.card_name()
            device.kernel("suppress", "decide_images")
        self.reason = f"asked for; {self.card}"
        self.seconds = {"gpu_start": perf_counter() - started, "upload": 0.0, "kernels": 0.0, "download": 0.0}
        self._turn = threading.Lock()  # one batch at a time bounds device memory, and keeps the timings apart

    def suppress(self, batch: Batch, best_suppressor: bool = False) -> Array:
        with self._turn, device.reporting_failures():
            return self._splitting(batch, best_suppressor)

    def tile(self, across: Array, down: Array, out: Array) -> None:
        cupy = device.cupy()
        with device.reporting_failures():
            started = perf_counter()
            tables = cupy.asarray(across), cupy.asarray(down)
            started = self._lap("upload", started)
            tiled = cupy.empty(out.shape, "float32")
            device.launch(device.kernel("tile", "tile"), out.size, *tables, len(across), down[0].size, out.size, tiled)
            started = self._lap("kernels", started)
            out[:] = tiled.get()
            self._lap("download", started)

    def _splitting(self, batch: Batch, best_suppressor: bool) -> Array:
        try:
            return self._run(batch, best_suppressor)
        except MemoryError:
            first = _first_half(batch)
            if first is None:
                raise
        # Outside the handler, whose traceback would keep the failed attempt's arrays alive.
        verdicts = np.empty(len(batch.groups), np.int32)
        for positions in (np.flatnonzero(first), np.flatnonzero(~first)):
            half = batch._replace(
                boxes=batch.boxes[positions],
                groups=batch.groups[positions],
                offsets=positions.searchsorted(batch.offsets),
            )
            found = self._splitting(half, best_suppressor)
            verdicts[positions] = np.where(found >= 0, positions[np.maximum(found, 0)], found)
        return verdicts

    def _run(self, batch: Batch, best_suppressor: bool) -> Array:
        if not len(batch.groups):
            return np.empty(0, np.int32)
        cupy = device.cupy()
        started = perf_counter()
        resident = batch._replace(boxes=cupy.asarray(batch.boxes), groups=cupy.asarray(batch.groups))
        started = self._lap("upload", started)
        decided = decide(resident, best_suppressor)
        started = self._lap("kernels", started)
        verdicts: Array = decided.get()
        self._lap("download", started)
        return verdicts

    def _lap(self, stage: str, started: float) -> float:
        device.wait()
        now = perf_counter()
        self.seconds[stage] += now - started
        return now


def _first_half(batch: Batch) -> Array | None:
    """Marks some of the images, or else some of the groups, so that the two parts cannot affect each other."""
    images = np.repeat(np.arange(len(batch.offsets) - 1), np.diff(batch.offsets))
    for keys in (images, batch.groups):
        if keys.min() < keys.max():
            first: Array = keys <= (int(keys.min()) + int(keys.max())) // 2
            return first
    return None
