"""Soft-NMS, merging and fusion beside their peers, and a million tiled boxes through the command."""

import json
import subprocess
import warnings
from functools import partial
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import detpost
from detpost.workloads import scene
from tests import method_peers, scenes
from tests.benchmarks.commands import DETPOST
from tests.benchmarks.timing import duration, race

WEIGHTS = (2, 1, 1)
CALLS = {
    "soft-linear": {"method": "soft-linear"},
    "soft-gaussian": {"method": "soft-gaussian"},
    "ios": {"overlap": "ios", "at_threshold": "drop"},
    "union": {"method": "union", "overlap": "ios", "at_threshold": "drop"},
    "average": {"method": "average", "at_threshold": "drop"},
    "wbf": {"method": "wbf", "iou_threshold": 0.55, "weights": WEIGHTS},
}


def _sahi(boxes, scores, metric):
    """It only finds the groups, so it is timed on less than detpost does. Each backend is a peer."""
    backends = ("numpy", "numba", "torchvision") if len(scores) <= 10_000 else ("numpy",)
    return {f"SAHI {name}": partial(method_peers.sahi_groups, boxes, scores, 0.5, metric, name) for name in backends}


def _once(run):
    started = perf_counter()
    return run(), perf_counter() - started


def against_peers(results):
    warnings.simplefilter("ignore")
    results.table("Other methods, through `detpost.suppress`", "Method and boxes", "detpost", "Peers", "Gain")
    for count, gain in ((1000, 1), (100_000, 10)):
        boxes, scores = scene(count)
        whole, models, labels = boxes.round(), np.arange(count) % 3, np.zeros(count, int)
        unit = (boxes.astype(float) + 100) / (boxes.max() + 200)
        inputs = {"soft-linear": whole, "soft-gaussian": whole, "wbf": unit}
        peers = {
            "soft-linear": {"OpenCV": lambda whole=whole, scores=scores: method_peers.opencv_soft(whole, scores)[0]},
            "soft-gaussian": {
                "OpenCV": lambda whole=whole, scores=scores: method_peers.opencv_soft(whole, scores, 0.5)[0]
            },
            "ios": _sahi(boxes, scores, "IOS"),
            "union": _sahi(boxes, scores, "IOS"),
            "average": _sahi(boxes, scores, "IOU"),
            "wbf": {"ensemble-boxes": partial(method_peers.ensemble_fusion, unit, scores, labels, models, WEIGHTS)},
        }
        for name, settings in CALLS.items():
            arrays = (inputs.get(name, boxes), scores, None, models if name == "wbf" else None)
            ours, times = partial(detpost.suppress, *arrays, **settings), {}
            for peer, run in peers[name].items():
                theirs, times[peer] = _once(run)  # on the large input, that one run is the timing
                differing = (
                    abs(len(theirs[0]) - len(ours().rows))
                    if name == "wbf"
                    else len(np.setxor1d(list(theirs), ours().rows))
                )
                assert differing <= count / 1000, f"{name}: {differing} rows differ from {peer}'s"
            times |= race({"detpost": ours, **(peers[name] if count == 1000 else {})}, 0.6)
            results.against(f"{name}, {count:,}", times, gain)


def crowded(results):
    results.table("Other methods on 200,000 crowded boxes", "Method", "identical", "crowd", "mixed sizes")
    inputs = [scenes.hard(name, 200_000) for name in ("identical", "crowd", "mixed sizes")]
    for name, settings in CALLS.items():
        models = np.arange(200_000) % 3 if name == "wbf" else None
        times = [_once(partial(detpost.suppress, *arrays, None, models, **settings))[1] for arrays in inputs]
        results.row(name, *map(duration, times))


def tiled(results, folder, count=1_000_000):
    """Memory is the peak beyond that of the same command on ten boxes."""
    folder.mkdir(parents=True, exist_ok=True)
    boxes, scores = scene(count)
    windows = (boxes[:, :2] // 512 * 512).astype(np.int32)
    columns = dict(zip(("x1", "y1", "x2", "y2"), (boxes - np.tile(windows, 2)).astype(np.float32).T, strict=True))
    table = pa.table(columns | {"score": scores, "window_xmin": windows[:, 0], "window_ymin": windows[:, 1]})
    pq.write_table(table, folder / "tiles.parquet")
    pq.write_table(table[:10], folder / "few.parquet")

    def run(name, options):
        line = (
            f"nms {name} --column offset_x=window_xmin,offset_y=window_ymin -q -o merged.parquet --report - {options}"
        )
        return json.loads(subprocess.check_output([DETPOST, *line.split()], cwd=folder))["peak_memory_bytes"]

    results.table("A million tiled boxes, whole command", "Options", "Time", "Bytes a box")
    for options in ("--overlap ios --method union", "--method average"):
        seconds = race({"detpost": partial(run, "tiles.parquet", options)})["detpost"]
        memory = (run("tiles.parquet", options) - run("few.parquet", options)) / count
        results.row(
            f"`{options}`", duration(seconds), f"{memory:.0f}", target="2 s, 150", met=seconds < 2 and memory < 150
        )
