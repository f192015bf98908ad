"""`detpost.nms` on arrays that are already on the GPU."""

import numpy as np
import pytest

import detpost
from tests import reference, scenes
from tests.engines.test_contract import LENGTHS, random_limits

A, A2, Z = (0, 0, 10, 10), (1, 0, 11, 10), (50, 50, 60, 60)


@pytest.fixture
def nms(cupy):
    def on_device(*arrays, **settings):
        kept = detpost.nms(*(cupy.asarray(np.asarray(array)) for array in arrays), **settings)
        assert type(kept) is cupy.ndarray
        assert kept.dtype == np.int64
        return kept.get().tolist()

    return on_device


@pytest.mark.usefixtures("paths")
def test_thresholds_and_limits(nms):
    random = np.random.default_rng(5)
    for _ in range(150):
        count, settings = random.choice(LENGTHS), random_limits(random)
        boxes, scores = scenes.lattice(random, count, random.choice([np.float32, np.float64]))
        scores, labels = (
            scores.astype(random.choice([np.float16, np.float32, np.float64])),
            random.integers(-1, 4, count),
        )
        assert nms(boxes, scores, labels, **settings) == reference.limited_nms(boxes, scores, labels, **settings), (
            settings
        )


@pytest.mark.usefixtures("paths")
def test_zeros_infinities_and_subnormal_scores_are_ordered_as_on_the_host(nms):
    scores = np.resize(np.array([0.0, -0.0, 1e-42, np.inf, -np.inf, 2e-42, -1e-42], np.float32), 100)
    boxes = np.arange(100)[:, None] * 20.0 + A
    assert nms(boxes, scores) == np.argsort(-scores, kind="stable").tolist()


def test_class_settings(nms):
    arrays = ([A, A2, Z, A], [0.5, 0.5, 0.5, 0.5], np.array([0, 1, 2, 900], np.int32))
    assert nms(*arrays, class_threshold={1: 0.6}, score_threshold=0.4) == [0, 2, 3]
    assert nms(*arrays, classes=[1, 2]) == [1, 2]
    assert nms(*arrays, background=0) == [1, 2, 3]
    assert nms(*arrays, classes=[-3]) == []
    assert nms(*arrays[:2], max_per_class=1) == [0]


def test_flipped_boxes(nms):
    arrays = ([(10, 10, 0, 0), A2], [0.9, 0.8])
    assert nms(*arrays, flipped="sort") == [0]
    assert nms(*arrays, flipped="keep") == [0, 1]
    with pytest.raises(detpost.DataError, match=r"row 0: .*\(10, 10, 0, 0\).*--box-format"):
        nms(*arrays)


def test_invalid_values(nms):
    with pytest.raises(detpost.DataError, match="row 1: the score is NaN"):
        nms([A, Z], [0.9, np.nan], max_per_image=0)
    boxes = [A, (0, 0, np.inf, 1), Z]
    with pytest.raises(detpost.DataError, match=r"row 1: .* not finite"):
        nms(boxes, [0.9, 0.8, 0.7])
    assert nms(boxes, [0.9, 0.8, 0.7], max_per_image=1) == [0]
    assert nms(boxes, [np.nan, 0.8, 0.7], invalid="drop") == [2]
    with pytest.raises(detpost.DataError, match="row 0: a label on the device must be below"):
        nms([A], [0.5], [2**31])


def test_what_device_arrays_cannot_do_is_refused(nms, cupy):
    with pytest.raises(detpost.UsageError, match="--box-format"):
        nms([A], [0.5], box_format="xywh")
    with pytest.raises(detpost.DataError, match=r"\[N, 4\]"):
        nms([A, Z], [0.5])
    with pytest.raises(detpost.DataError, match="not uint64"):
        nms([A], [0.5], np.array([2**63], np.uint64))
    with pytest.raises(detpost.DataError, match="some on the host"):
        detpost.nms(cupy.asarray(np.array([A])), np.array([0.5]))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [5000, 300_000])
def test_strided_torch_tensors_through_dlpack(count):
    torch = pytest.importorskip("torch")
    boxes, scores = scenes.hard("clusters", count)
    rows = torch.from_numpy(np.column_stack([boxes, scores])).cuda().requires_grad_()
    kept = torch.from_dlpack(detpost.nms(rows[:, :4], rows[:, 4]))
    assert kept.is_cuda
    assert kept.tolist() == detpost.nms(boxes, scores).tolist()
