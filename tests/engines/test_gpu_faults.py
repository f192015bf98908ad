"""A GPU that is missing, too small or failing, and when `auto` takes or leaves one."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import detpost
from detpost.engines import choice
from detpost.engines.contract import NO_LIMIT, Batch
from detpost.engines.cpu import CpuEngine
from detpost.errors import EngineError
from tests import scenes
from tests.standin import simulated_gpu

CAUSES_AND_REMEDIES = {
    "cupy": ("CuPy is not installed", "`gpu` extra"),
    "driver": ("driver is missing or too old", "Install a current driver"),
    "device": ("no CUDA device", "CUDA_VISIBLE_DEVICES"),
    "nvrtc": ("libnvrtc", "`gpu` extra"),
}


def batch_of(images, group_count, length=120):
    boxes = np.concatenate([scenes.hard("crowd", length, image)[0] for image in range(images)])
    groups = (np.arange(len(boxes)) % group_count).astype(np.int32)
    return Batch(boxes, groups, group_count, np.arange(images + 1) * length, 0.125, NO_LIMIT, np.array([NO_LIMIT]))


def assert_agrees_with_the_cpu(engine, batch):
    expected = CpuEngine(1).suppress(batch, best_suppressor=True)
    assert (expected >= 0).any()
    assert engine.suppress(batch, best_suppressor=True).tolist() == expected.tolist()


@pytest.fixture
def auto(monkeypatch):
    """An AutoEngine after one batch, by clocks on which that takes the CPU 10 s and the GPU no time."""
    monkeypatch.setattr(choice, "perf_counter", itertools.count(0, 10).__next__)
    monkeypatch.setattr("detpost.engines.gpu.engine.perf_counter", lambda: 0)
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 2)
    monkeypatch.setattr(choice, "GPU_SECONDS_PER_BATCH", 0)
    monkeypatch.setattr(choice, "GPU_SECONDS_PER_CANDIDATE", 0)
    engine = choice.AutoEngine(1)
    engine.suppress(batch_of(1, 1))
    return engine


@pytest.mark.parametrize("missing", CAUSES_AND_REMEDIES)
def test_asking_for_a_missing_gpu_gives_the_cause_and_the_remedy(missing):
    with simulated_gpu(missing=missing), pytest.raises(EngineError) as raised:
        detpost.nms(*scenes.hard("crowd", 10), engine="gpu")
    for words in (*CAUSES_AND_REMEDIES[missing], "--engine cpu"):
        assert words in str(raised.value)


@pytest.mark.parametrize("missing", CAUSES_AND_REMEDIES)
def test_auto_says_why_it_stays_on_the_cpu(auto, missing):
    with simulated_gpu(missing=missing):
        auto.review(0.1)
        assert_agrees_with_the_cpu(auto, batch_of(2, 2))
    assert auto.name == "cpu"
    assert CAUSES_AND_REMEDIES[missing][0] in auto.reason


@pytest.mark.usefixtures("paths")
@pytest.mark.parametrize(("images", "group_count"), [(8, 1), (1, 8), (2, 4)], ids=["images", "groups", "both"])
def test_a_batch_too_large_for_the_device_is_split(images, group_count):
    batch = batch_of(images, group_count, 960 // images)
    with simulated_gpu() as cupy:
        choice.open_gpu().suppress(batch)
    # Half the batch is still too large, so with two images the groups must be split as well.
    with simulated_gpu(memory_limit=cupy.memory.peak - batch.boxes.nbytes) as small:
        assert_agrees_with_the_cpu(choice.open_gpu(), batch)
    assert small.memory.used == 0


def test_a_batch_that_cannot_be_split_is_a_clear_error():
    with simulated_gpu(memory_limit=1000) as cupy:
        with pytest.raises(EngineError, match=r"out of memory .* --engine cpu"):
            choice.open_gpu().suppress(batch_of(2, 1))
        assert not cupy.launches


@pytest.mark.parametrize(
    ("options", "cause"), [({"memory_limit": 3000}, "out of memory"), ({"fail_after": 1}, "LAUNCH_FAILED")]
)
def test_failures_with_device_arrays_are_engine_errors(options, cause):
    with simulated_gpu(**options) as cupy:
        arrays = [cupy.asarray(array) for array in scenes.hard("crowd", 100)]
        with pytest.raises(EngineError, match=cause):
            detpost.nms(*arrays)


@pytest.mark.parametrize(("share_done", "name"), [(0, "cpu"), (0.1, "gpu"), (0.7, "gpu"), (0.73, "cpu"), (1, "cpu")])
def test_auto_moves_when_the_rest_would_repay_twice_the_start(auto, share_done, name):
    with simulated_gpu() as cupy:
        auto.review(share_done)
        assert_agrees_with_the_cpu(auto, batch_of(2, 2))
    assert auto.name == name
    assert (cupy.launches > 0) == ("moved to the GPU" in auto.reason) == (name == "gpu")


def test_auto_stays_where_the_gpu_would_be_no_faster(auto, monkeypatch):
    monkeypatch.setattr(choice, "GPU_SECONDS_PER_CANDIDATE", 20 / 120)
    with simulated_gpu():
        auto.suppress(batch_of(1, 1))
        auto.review(0.01)
    assert auto.name == "cpu"


def test_auto_does_not_trust_a_gpu_whose_first_batch_differs(auto):
    with simulated_gpu(transform=lambda source: source.replace("whole)) > threshold", "whole)) > 0.99")):
        auto.review(0.1)
        assert_agrees_with_the_cpu(auto, batch_of(2, 2))
    assert auto.name == "cpu"
    assert "first batch differed" in auto.reason


def test_auto_leaves_a_gpu_that_proves_slower(auto, monkeypatch):
    monkeypatch.setattr("detpost.engines.gpu.engine.perf_counter", itertools.count(0, 100).__next__)
    with simulated_gpu():
        auto.review(0.1)
        assert_agrees_with_the_cpu(auto, batch_of(1, 1))
    assert auto.name == "cpu"
    assert "proved faster" in auto.reason


@pytest.mark.usefixtures("paths")
def test_the_cpu_finishes_when_the_gpu_fails(auto):
    with simulated_gpu(fail_after=2) as cupy:
        auto.review(0.1)
        for images in range(1, 5):
            assert_agrees_with_the_cpu(auto, batch_of(images, 2))
            auto.review(0.2)
            assert auto.name == "cpu" or images < 3
    assert cupy.launches == 2
    assert "the CPU finished the job" in auto.reason
    assert "LAUNCH_FAILED" in auto.reason


@pytest.mark.parametrize(("share_done", "imported"), [(0.9, False), (0.01, True)], ids=["small", "large"])
def test_auto_imports_cupy_only_for_a_large_job(tmp_path, share_done, imported):
    (tmp_path / "cupy.py").write_text("print('imported'); raise ImportError")
    script = f"""
import itertools, numpy as np, detpost
from detpost.engines import choice, contract
detpost.nms([[0, 0, 1, 1]], [0.5], engine="auto")
choice.perf_counter, choice.GPU_START_SECONDS = itertools.count().__next__, 2
auto = choice.choose("auto", 1)
auto.suppress(contract.Batch(np.ones((1, 4)), np.int32([0]), 1, np.array([0, 1]), 0.5, 9, np.array([9])))
auto.review({share_done})
"""
    (tmp_path / "job.py").write_text(script)  # a script's folder comes first on the import path
    done = subprocess.run([sys.executable, tmp_path / "job.py"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert ("imported" in done.stdout) == imported
