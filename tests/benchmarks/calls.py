"""The Python interface beside its peers, and inputs that could make it quadratic."""

import subprocess
import sys
from functools import partial
from time import perf_counter

import numpy as np

import detpost
from detpost.report import peak_memory
from detpost.workloads import scene
from tests import scenes
from tests.benchmarks.timing import duration, race
from tests.onnx_nms import model_bytes


def _peers(boxes, scores):
    """Each gets the input in its own form, converted beforehand. The quadratic ones sit out the large sizes."""
    import cv2
    import lsnms
    import onnxruntime
    import powerboxes
    import torch
    import torchvision

    session = onnxruntime.InferenceSession(model_bytes())
    feed = {"boxes": boxes[None], "scores": scores[None, None], "limit": np.array([len(scores)])}
    feed |= {"iou": np.float32([0.5]), "score": np.float32([0])}
    sized, doubles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float), scores.astype(float)
    peers = {"lsnms": partial(lsnms.nms, boxes, scores, 0.5)}
    if len(scores) <= 100_000:
        peers["powerboxes rtree"] = partial(powerboxes.rtree_nms, boxes, doubles, 0.5, 0.0)
    if len(scores) <= 10_000:
        peers["powerboxes"] = partial(powerboxes.nms, boxes, doubles, 0.5, 0.0)
        peers["onnxruntime"] = lambda: session.run(None, feed)[0][:, 2]
        peers["opencv"] = partial(cv2.dnn.NMSBoxes, sized, scores, 0, 0.5)
        peers["torchvision"] = partial(torchvision.ops.nms, torch.from_numpy(boxes), torch.from_numpy(scores), 0.5)
    return peers


def nms(results):
    results.table("`detpost.nms`, one class, IoU 0.5", "Boxes", "detpost", "Peers", "Gain")
    for count, gain in ((200, None), (1000, 4), (10_000, 6), (100_000, 8), (1_000_000, 10)):
        boxes, scores = scene(count)
        peers, ours = _peers(boxes, scores), partial(detpost.nms, boxes, scores, iou_threshold=0.5)
        for name, peer in peers.items():  # some work in double, which may move a row at the threshold
            assert len(np.setxor1d(ours(), np.asarray(peer()))) <= count / 100_000, f"{name} disagrees"
        times = race({"detpost": ours, **peers}, 2)
        results.against(f"{count:,}", times, gain)
        if gain is None:
            behind = times.pop("detpost") - min(times.values())
            results.row(
                f"{count:,}, behind the fastest by", f"{behind * 1e6:.1f} µs", "", "", target="10 µs", met=behind < 1e-5
            )


def cliffs(results):
    results.table("500,000 awkward boxes", "Input", "IoU", "Time", "Peak memory")
    for name in scenes.HARD:
        for threshold in (0.5, 0.01):
            command = [sys.executable, "-m", __name__, name, str(threshold)]  # its own process, for its own peak
            seconds, memory = map(float, subprocess.check_output(command).split())
            met = seconds < 4 and memory < 2e9
            results.row(name, threshold, duration(seconds), f"{memory / 1e6:.0f} MB", target="4 s, 2 GB", met=met)


def _numpy_priors(levels):
    """Broadcasts each level's cell over its grid, as a user of NumPy would."""
    parts = []
    for (columns, rows), steps, offset, halves in levels:
        x, y = (
            (np.arange(count, dtype=np.float32) + offset) * step
            for count, step in zip((columns, rows), steps, strict=True)
        )
        centers = np.stack(np.meshgrid(x, y) * 2, axis=-1)
        parts.append((centers[:, :, None] + np.hstack([-halves, halves])).reshape(-1, 4))
    return np.concatenate(parts)


def priors(results):
    import torch
    from torchvision.models.detection import anchor_utils, image_list, retinanet

    ratios, scales = [[2], [2, 3], [2, 3], [2, 3], [2], [2]], [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
    steps = [8, 16, 32, 64, 100, 300]
    ssd, retina = anchor_utils.DefaultBoxGenerator(ratios, scales=scales, steps=steps), retinanet._default_anchorgen()
    ssd_maps = [(side, side) for side in (38, 19, 10, 5, 3, 1)]
    retina_maps = [(-(-3840 // stride), -(-2176 // stride)) for stride in (8, 16, 32, 64, 128)]
    # The NumPy peer is handed its cells' shapes, and only tiles them.
    ssd_levels = [
        (cells, (step, step), 0.5, pairs.clamp(0, 1).numpy() * 150)
        for cells, step, pairs in zip(ssd_maps, steps, ssd._wh_pairs, strict=True)
    ]
    retina_levels = [
        (cells, (3840 // cells[0], 2176 // cells[1]), 0, anchors.numpy()[:, 2:])
        for cells, anchors in zip(retina_maps, retina.cell_anchors, strict=True)
    ]
    results.table("`detpost.prior_boxes`", "Priors", "detpost", "Peers", "Gain")
    for preset, size, generator, maps, levels in (
        ("ssd300-torchvision", (300, 300), ssd, ssd_maps, ssd_levels),
        ("retinanet", (3840, 2176), retina, retina_maps, retina_levels),
    ):
        images = image_list.ImageList(torch.empty(1, 0, *size[::-1]), [size[::-1]])
        rivals = {
            "detpost": partial(detpost.prior_boxes, preset, input_size=size),
            "torchvision": partial(generator, images, [torch.empty(1, 0, *cells[::-1]) for cells in maps]),
            "NumPy": partial(_numpy_priors, levels),
        }
        assert np.array_equal(rivals["detpost"](), rivals["torchvision"]()[0].numpy())
        assert np.allclose(rivals["detpost"](), rivals["NumPy"](), atol=1e-3)
        name = f"{preset}, {size[0]}x{size[1]}"
        results.against(name, race(rivals), 2)
        ours = rivals["detpost"]
        rivals["detpost"] = lambda ours=ours: (detpost.api._layout.cache_clear(), ours())
        results.against(f"{name}, settings not seen before", race(rivals), None)


if __name__ == "__main__":
    arrays = scenes.hard(sys.argv[1], 500_000)
    run = detpost.nms
    started = perf_counter()
    run(*arrays, iou_threshold=float(sys.argv[2]))
    print(perf_counter() - started, peak_memory())
