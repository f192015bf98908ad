"""Every engine against the reference."""

import numpy as np
import pytest

import detpost
from detpost.engines import choice
from detpost.engines.contract import KEPT, NO_LIMIT, SKIPPED, Batch
from tests import reference, scenes

LENGTHS = (0, 1, 2, 31, 32, 33, 63, 64, 65, 129, 300)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_empty_boxes_and_ious_at_the_threshold(engine, paths, dtype):
    random = np.random.default_rng(1)
    for count in LENGTHS:
        for threshold in scenes.THRESHOLDS:
            boxes, scores = scenes.lattice(random, count, dtype)
            labels = random.integers(0, random.choice([1, 3]), count)
            kept = detpost.nms(boxes, scores, labels, iou_threshold=threshold, engine=engine)
            assert kept.tolist() == reference.nms(boxes, scores, labels, threshold), (count, threshold)


@pytest.mark.parametrize("name", scenes.HARD)
def test_scenes_that_strain_the_spatial_index(engine, small_thresholds, name):
    boxes, scores = scenes.hard(name, 700)
    for threshold in scenes.THRESHOLDS:
        kept = detpost.nms(boxes, scores, iou_threshold=threshold, engine=engine)
        assert kept.tolist() == reference.nms(boxes, scores, None, threshold), threshold


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("name", [*scenes.HARD, "lattice"])
def test_every_build_and_thread_count(build, small_thresholds, name, threads):
    random = np.random.default_rng(threads)
    for threshold in scenes.THRESHOLDS[threads % 2 :: 2]:
        dtype = random.choice([np.float32, np.float64])
        boxes, scores = scenes.lattice(random, 1200, dtype) if name == "lattice" else scenes.hard(name, 1200, threads)
        boxes, labels = boxes.astype(dtype), random.integers(0, random.choice([1, 2]), 1200)
        kept = detpost.nms(boxes, scores, labels, iou_threshold=threshold, threads=threads)
        assert kept.tolist() == reference.nms(boxes, scores, labels, threshold), threshold


def test_float64_boxes_whose_reach_overflows(engine, small_thresholds):
    random, most = np.random.default_rng(0), np.finfo(float).max
    left, top = random.uniform(-0.5, 0, 400) * most, random.uniform(0, 1e-3, 400)
    boxes, scores = (
        np.column_stack([left, top, left + random.uniform(0.3, 0.9, 400) * most, top + 1e-3]),
        random.random(400),
    )
    assert detpost.nms(boxes, scores, iou_threshold=0.3, engine=engine).tolist() == reference.nms(
        boxes, scores, None, 0.3
    )


def random_limits(random):
    names = ("top_k_per_class", "top_k_per_image", "max_per_class", "max_per_image")
    settings = {name: int(random.choice([0, 1, 3, 10, 40, 150])) for name in names if random.random() < 0.4}
    settings |= {"class_agnostic": bool(random.random() < 0.3), "iou_threshold": float(random.choice([0.1, 0.5]))}
    return settings | ({"score_threshold": 0.25} if random.random() < 0.3 else {})


def test_limits(engine, paths):
    random = np.random.default_rng(2)
    for _ in range(120):
        count, settings = random.choice(LENGTHS), random_limits(random)
        boxes, scores = scenes.lattice(random, count)
        labels = random.integers(-1, 4, count)
        kept = detpost.nms(boxes, scores, labels, engine=engine, **settings)
        assert kept.tolist() == reference.limited_nms(boxes, scores, labels, **settings), settings


def test_best_suppressors_in_a_batch_of_short_and_long_images(engine, paths):
    lengths = [30, 0, 400, 5, 1, 250, 200, 0]
    offsets = np.cumsum([0, *lengths])
    boxes = np.concatenate([scenes.hard("crowd", max(count, 8), count)[0][:count] for count in lengths])
    groups = np.random.default_rng(3).integers(-1, 2, len(boxes)).astype(np.int32)
    expected = np.full(len(boxes), SKIPPED)
    for start, count in zip(offsets, lengths, strict=False):
        for position in start + np.flatnonzero(groups[start : start + count] >= 0):
            rivals = start + np.flatnonzero(
                (expected[start:position] == KEPT) & (groups[start:position] == groups[position])
            )
            expected[position] = next(iter(rivals[reference.iou(boxes[position], boxes[rivals]) > 0.125]), KEPT)
    batch = Batch(boxes, groups, 2, offsets, 0.125, NO_LIMIT, np.array([NO_LIMIT]))
    chosen = choice.choose(engine, 2)
    assert chosen.suppress(batch, best_suppressor=True).tolist() == expected.tolist()
    any_suppressor = chosen.suppress(batch)
    assert ((any_suppressor == KEPT) == (expected == KEPT)).all()
    for position in np.flatnonzero(any_suppressor >= 0):
        assert expected[any_suppressor[position]] == KEPT
        assert reference.iou(boxes[position], boxes[[any_suppressor[position]]]) > 0.125


def test_work_stops_at_the_limits(engine, monkeypatch):
    monkeypatch.setattr("detpost.engines.gpu.suppress.WINDOW", 48)
    boxes = (np.arange(500)[:, None] * 20 + (0, 0, 10, 10)).astype(np.float32)
    batch = Batch(boxes, np.zeros(500, np.int32), 1, np.array([0, 500]), 0.5, NO_LIMIT, np.array([NO_LIMIT]))
    for limited in (batch._replace(group_limit=10), batch._replace(image_limits=np.array([10]))):
        verdicts = choice.choose(engine, 1).suppress(limited)
        assert (verdicts[:10] == KEPT).all()
        assert (verdicts[48:] == SKIPPED).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", scenes.HARD)
def test_the_engines_agree_on_large_scenes(name):
    boxes, scores = scenes.hard(name, 200_000)
    labels = np.random.default_rng(4).integers(0, 2, len(boxes))
    for threshold, dtype in ((0, np.float32), (0.01, np.float64), (0.5, np.float32), (0.8, np.float32)):
        on_cpu, on_gpu = (
            detpost.nms(boxes.astype(dtype), scores, labels, iou_threshold=threshold, engine=engine)
            for engine in ("cpu", "gpu")
        )
        assert np.array_equal(on_cpu, on_gpu), threshold
