"""The Python interface, and faults that other tools' users have reported."""

import doctest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import detpost
from detpost import api
from detpost.workloads import scene
from tests.running import A2, A, Z, boxes_table

CHAIN = [A, (3, 0, 13, 10), (6, 0, 16, 10)]


@pytest.mark.parametrize(
    ("boxes", "labels", "settings", "kept"),
    [
        pytest.param(np.float16([(0, 0, 400, 400), (8, 8, 408, 408)]), None, {}, [0], id="float16 areas"),
        pytest.param([A, (-11, -11, -1, -1)], [0, 1], {}, [0, 1], id="negative coordinates"),
        pytest.param([(7680, 7680, 7700, 7700), (0, 0, 20, 20)], [0, 1], {}, [0, 1], id="no class shift"),
        pytest.param([A] * 200, None, {}, [0], id="tied scores"),
        pytest.param([(0, 0, 2, 1), (0, 0, 1, 1)], None, {}, [0, 1], id="strictly above"),
        pytest.param([A, Z], None, {"iou_threshold": 0, "at_threshold": "drop"}, [0, 1], id="disjoint at 0"),
        pytest.param([A, (0, 0, 10, 5)], None, {}, [0, 1], id="no extra pixel"),
        pytest.param(CHAIN, None, {}, [0, 2], id="a dropped box suppresses nothing"),
        pytest.param(CHAIN, None, {"iou_threshold": 0.2}, [0], id="chain at 0.2"),
        pytest.param([A, Z, A], [0, 0, 1], {"max_per_image": 2}, [0, 1], id="ties do not overrun a limit"),
        pytest.param([A, Z], None, {"max_per_image": 0}, [], id="a limit of 0"),
        pytest.param([A, (20, 20, 20, 30), (20, 20, 20, 30)], None, {}, [0, 1, 2], id="empty boxes"),
        pytest.param(np.int32([A, A2]) + 2**30, None, {}, [0], id="integers that float32 cannot hold"),
        pytest.param([A, A2, A], ["cat", "dog", "cat"], {}, [0, 1], id="text labels"),
    ],
)
def test_reported_faults(engine, boxes, labels, settings, kept):
    assert detpost.nms(boxes, [0.5] * len(boxes), labels, engine=engine, **settings).tolist() == kept


@pytest.mark.parametrize("threads", [1, 3])
def test_there_is_no_hidden_cap(threads):
    cells = np.indices((300, 300)).reshape(2, -1).T * 20
    grid = np.hstack([cells, cells + 10])
    boxes = np.vstack([grid, grid + 1, [(0, 0, 6000, 6000)]]).astype(np.float32)
    scores = np.repeat([0.9, 0.8, 0.1], [len(grid), len(grid), 1])
    assert detpost.nms(boxes, scores, threads=threads).tolist() == [*range(len(grid)), len(boxes) - 1]


def test_docstring_examples():
    assert doctest.testmod(api) == (0, 3)


def test_settings_that_need_a_full_source():
    assert detpost.nms([A, A2], [[0.1, 0.9, 0], [0.8, 0.1, 0]], best_class=True).tolist() == [0, 1]
    assert detpost.nms(np.zeros((2, 4)), [0.5, 0.9], priors=np.array([A, A2])).tolist() == [1]
    assert detpost.nms([], []).dtype == np.int64


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (([A, Z], [1]), {}, "do not match"),
        (([A], [1], [1, 2]), {}, "one score and one label"),
        (([[A], [A]], [[1], [1]]), {}, "one image"),
        (([A], [[0.5, 0.5]]), {}, "best_class=True"),
        (([A, (1,)], [1, 1]), {}, "boxes cannot be read"),
        (([A], [np.nan]), {}, "row 0: the score is NaN"),
        (([A], [1]), {"iou_thresh": 0.5}, "Did you mean iou_threshold"),
        (([A], [1]), {"emit": "padded"}, "does not apply"),
    ],
)
def test_bad_calls(arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        detpost.nms(*arguments, **settings)


def test_an_edited_preset_file_is_read_again(tmp_path):
    for limit in (1, 2):
        (tmp_path / "mine.toml").write_text(f"max_per_image = {limit}")
        assert len(detpost.nms([A, Z], [1, 1], preset=str(tmp_path / "mine.toml"))) == limit


def test_calls_from_many_threads():
    scenes = [scene(3000, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda arrays: detpost.nms(*arrays, max_per_image=50).tolist(), scenes))
    assert found == [detpost.nms(*arrays)[:50].tolist() for arrays in scenes]


def test_filter_table_carries_every_column():
    table = boxes_table([A, A2, Z], [0.9, 0.8, 0.7], tag=["a", "b", "c"])
    kept = detpost.filter_table(table)
    assert kept.drop_columns("index") == table.take([0, 2])
    assert kept["index"].to_pylist() == [0, 2]
    assert detpost.filter_table(table.append_column("masks", [[[]] * 3])).num_rows == 2
    assert detpost.filter_table(table[:0]).schema == kept.schema
