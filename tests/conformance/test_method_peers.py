"""Soft-NMS, fusion and merging against their peers, live, on real detector output."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import detpost
from tests import method_peers
from tests.paths import SAMPLES
from tests.running import corners

pytestmark = pytest.mark.filterwarnings("ignore")  # the peers' own


@pytest.fixture(params=["astronaut.png", "coffee.png", "chelsea.png"])
def photo(request):
    table = pq.read_table(SAMPLES / "detections.parquet", filters=[("image", "=", request.param)])
    return corners(table), table["score"].to_numpy(), table["label"].to_numpy()


@pytest.mark.parametrize("sigma", [None, 0.5])
def test_soft_nms_against_opencv(photo, sigma):
    pytest.importorskip("cv2")
    boxes, scores = photo[0].round(), photo[1]
    rows, decayed = method_peers.opencv_soft(boxes, scores, sigma, 0.4321)
    settings = {"method": "soft-gaussian"} if sigma else {"method": "soft-linear", "iou_threshold": 0.4321}
    found = detpost.suppress(boxes, scores, **settings)
    assert found.rows.tolist() == rows.tolist()
    np.testing.assert_allclose(found.scores, decayed, 1e-4)


def test_fusion_against_ensemble_boxes(photo):
    pytest.importorskip("ensemble_boxes")
    boxes, scores, labels = ((photo[0] + 200) / 1000).astype(float), photo[1].astype(float), photo[2]
    assert boxes.min() > 0 and boxes.max() < 1
    models, weights = np.arange(len(boxes)) % 3, (2, 1, 1.5)
    expected = method_peers.ensemble_fusion(boxes, scores, labels, models, weights)
    found = detpost.suppress(boxes, scores, labels, models, method="wbf", weights=weights, iou_threshold=0.55)
    for ours, theirs in zip((found.boxes, found.scores, found.labels), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)


def test_ios_and_union_against_sahis_groups(photo):
    pytest.importorskip("sahi")
    boxes, scores, _ = photo
    groups = method_peers.sahi_groups(boxes, scores)
    found = detpost.suppress(boxes, scores, overlap="ios", method="union", at_threshold="drop")
    assert found.rows.tolist() == list(groups)
    for box, merged, (keeper, others) in zip(found.boxes, found.merged, groups.items(), strict=True):
        members = boxes[[keeper, *others]]
        assert (merged, box.tolist()) == (len(members), [*members[:, :2].min(axis=0), *members[:, 2:].max(axis=0)])
