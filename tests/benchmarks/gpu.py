"""The GPU engine beside torchvision's CUDA NMS on the same card: `python -m tests.benchmarks.gpu`."""

from time import perf_counter

import cupy
import numpy as np
import torch
import torchvision

import detpost
from detpost.engines.gpu import device
from detpost.workloads import batch, scene
from tests import scenes
from tests.benchmarks.timing import Results, duration, race


def finished(run):
    def run_and_wait():
        run()
        torch.cuda.synchronize()

    return run_and_wait


def require_agreement(ours, on_cpu, peer):
    """torchvision's CUDA kernel fuses a multiply-add and `batched_nms` shifts boxes, so a few rows may differ."""
    assert np.array_equal(ours.get(), on_cpu), "the engines disagree"
    differing = np.setxor1d(on_cpu, peer.cpu().numpy())
    assert len(differing) <= len(on_cpu) / 1000, f"{len(differing)} rows differ from torchvision's"


def one_image(results, count, classes, factor):
    host = [*scene(count)] + ([np.random.default_rng(0).integers(classes, size=count)] if classes > 1 else [])
    ours, theirs = [cupy.asarray(array) for array in host], [torch.from_numpy(array).cuda() for array in host]
    peer = torchvision.ops.batched_nms if classes > 1 else torchvision.ops.nms
    require_agreement(detpost.nms(*ours), detpost.nms(*host), peer(*theirs, 0.5))
    times = race({"detpost": finished(lambda: detpost.nms(*ours)), peer.__name__: finished(lambda: peer(*theirs, 0.5))})
    results.against(f"{count:,} boxes, {classes} class{'es' * (classes > 1)}", times, factor)


def many_images(results, images=500, count=10_000, classes=80):
    """One call with a label for each image and class, against one `batched_nms` an image, its fastest way."""
    boxes, scores, labels = batch(images, count, classes).values()
    host = [boxes.reshape(-1, 4), scores.ravel(), (labels + classes * np.arange(images)[:, None]).ravel()]
    ours, theirs = (
        [cupy.asarray(array) for array in host],
        [torch.from_numpy(a).cuda() for a in (boxes, scores, labels)],
    )

    def peer():
        return [torchvision.ops.batched_nms(*image, 0.5) for image in zip(*theirs, strict=True)]

    require_agreement(
        detpost.nms(*ours), detpost.nms(*host), torch.cat([kept + i * count for i, kept in enumerate(peer())])
    )
    times = race({"detpost": finished(lambda: detpost.nms(*ours)), "batched_nms": finished(peer)})
    results.against(f"{images} images of {count:,} boxes, {classes} classes", times, 10)


def alone(results, name, boxes, scores, threshold, target="", limits=None):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    arrays = cupy.asarray(boxes), cupy.asarray(scores)
    kept = detpost.nms(*arrays, iou_threshold=threshold).get()
    memory = pool.total_bytes()
    started = perf_counter()
    on_cpu = detpost.nms(boxes, scores, iou_threshold=threshold)
    cpu_seconds = perf_counter() - started
    assert np.array_equal(kept, on_cpu), "the engines disagree"
    seconds = race({"detpost": finished(lambda: detpost.nms(*arrays, iou_threshold=threshold))}, 0.1, 1)["detpost"]
    met = None if limits is None else seconds < limits[0] and memory < limits[1]
    results.row(name, duration(seconds), f"{memory / 1e6:,.0f} MB", duration(cpu_seconds), target=target, met=met)


def main():
    results = Results()
    print(f"{device.card_name()}, CuPy {cupy.__version__}, torchvision {torchvision.__version__}")
    results.table("Arrays on the device, IoU 0.5", "Input", "detpost", "torchvision", "Gain")
    for classes in (1, 80):
        for count, factor in ((1000, 2), (10_000, 5), (100_000, 10)):
            one_image(results, count, classes, factor)
    many_images(results)
    results.table("One huge group", "Input", "GPU", "Device memory, input included", "CPU engine")
    alone(results, "1,000,000 boxes", *scene(10**6), 0.5)
    alone(results, "10,000,000 boxes", *scene(10**7), 0.5, "1 s, 2 GB", (1, 2e9))
    for name in scenes.HARD[1:]:
        for threshold in (0.01, 0.5):
            alone(results, f"500,000, {name}, IoU {threshold}", *scenes.hard(name, 500_000), threshold)
    results.finish()


if __name__ == "__main__":
    main()
