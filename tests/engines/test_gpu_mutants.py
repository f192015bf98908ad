"""Bugs planted in the kernels are caught on the stand-in, so its agreement with the reference has weight."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.engines.gpu import device, suppress
from tests import reference, scenes
from tests.standin import SCHEDULES, simulated_gpu

CAUGHT = 42  # an exit code that no other failure gives


def ious_at_the_threshold(cupy):
    """An IoU that is one rounding off, either way, changes a verdict."""
    random, scores = np.random.default_rng(0), np.float32([2, 1])
    for _ in range(40):
        boxes = (random.random((2, 4)) + np.array([0, 0, 2, 2])).astype(np.float32)
        (iou,) = reference.iou(boxes[0], boxes[1:])
        for threshold in map(float, (iou, np.nextafter(iou, np.float32(0)))):
            kept = detpost.nms(boxes, scores, iou_threshold=threshold, engine="gpu")
            assert kept.tolist() == reference.nms(boxes, scores, None, threshold)


def crowded_images(cupy):
    for name in ("chain", "crowd"):
        boxes, scores = scenes.hard(name, 300)
        kept = detpost.nms(boxes, scores, iou_threshold=0.3, engine="gpu")
        assert kept.tolist() == reference.nms(boxes, scores, None, 0.3)


def long_images(cupy):
    boxes, scores = scenes.hard("crowd", 500)
    labels = np.arange(500) % 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suppress, "WINDOW", 48)
        for limit in (500, *range(30, 60)):
            settings = {"iou_threshold": 0.3, "max_per_image": limit}
            kept = detpost.nms(boxes, scores, labels, engine="gpu", **settings)
            assert kept.tolist() == reference.limited_nms(boxes, scores, labels, **settings)


def device_arrays(cupy):
    random = np.random.default_rng(0)
    for settings in ({}, {"top_k_per_class": 20}, {"max_per_image": 5}):
        arrays = (*scenes.lattice(random, 200), random.integers(0, 3, 200))
        kept = detpost.nms(*map(cupy.asarray, arrays), **settings)
        assert kept.get().tolist() == reference.limited_nms(*arrays, **settings)


# The check that must fail, then pairs of a piece of the source and what replaces it.
MUTANTS = {
    ">= for >": (ious_at_the_threshold, ") > threshold", ") >= threshold"),
    "no division": (ious_at_the_threshold, '"div.rn", a / b', '"div.rn", a * (1 / b)'),
    "fused union": (
        ious_at_the_threshold,
        "minus(plus(area_of(a), area_of(b)), shared)",
        "__builtin_fmaf(-width, height, plus(area_of(a), area_of(b)))",
    ),
    "no barrier after the ticket": (crowded_images, "+ 1;\n    __syncthreads();", "+ 1;"),
    "no wait for a verdict": (crowded_images, "== UNDECIDED)", "== UNDECIDED && false)"),
    "dropped boxes suppress": (crowded_images, "other) == KEPT", "other) != SKIPPED"),
    "short reach": (long_images, "(size[axis] + other)", "size[axis]"),
    "index ignores groups": (long_images, "other_group == group", "true", "(uint64)group << 20", "0ull"),
    "image limit one short": (long_images, "+ 1 >= image_limit", "+ 2 >= image_limit"),
    "ties reversed": (device_arrays, "(other < first + i)", "(other > first + i)"),
    "class limit one over": (
        device_arrays,
        "place < limit) return",
        "place <= limit) return",
        "place - limit]",
        "place - limit - 1]",
    ),
    "no barrier after counting": (device_arrays, "fault = count;\n    __syncthreads();", "fault = count;"),
}


def mutate(name, source):
    _, *pieces = MUTANTS[name]
    for old, new in zip(pieces[::2], pieces[1::2], strict=True):
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("check", dict.fromkeys(check for check, *_ in MUTANTS.values()))
def test_the_true_kernels_pass(check, schedule):
    with simulated_gpu(schedule=schedule) as cupy:
        check(cupy)


@pytest.mark.parametrize("name", MUTANTS)
def test_a_planted_bug_is_caught(name):
    sources = "".join(path.read_text() for path in Path(device.__file__).parent.glob("*.cu"))
    for old in MUTANTS[name][1::2]:
        assert sources.count(old) == 1, f"{old!r} no longer names one place in the kernels"
    with simulated_gpu():  # skips where the subprocess could not run
        done = subprocess.run(
            [sys.executable, "-m", __name__, name],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=120,
        )
    # Without a barrier, junk from shared memory is used as an index.
    crashes = (-signal.SIGSEGV, -signal.SIGBUS) if "barrier" in name else ()
    assert done.returncode in (CAUGHT, *crashes), done.stderr or "the bug went unnoticed"


def _run_mutant(name):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for schedule in SCHEDULES:
        with simulated_gpu(schedule=schedule, transform=lambda source: mutate(name, source)) as cupy:
            try:
                MUTANTS[name][0](cupy)
            except (AssertionError, detpost.DataError):  # a mutant that does not build is an EngineError
                sys.exit(CAUGHT)


if __name__ == "__main__":
    _run_mutant(sys.argv[1])
