"""Model presets on real dumps, against the models' own stored results and the ground truth."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost.coco import COCO91
from tests import reference
from tests.paths import DUMPS, SAMPLES, needs_shared
from tests.running import corners


def dumps(sample, *shared):
    others = (pytest.param(DUMPS / f"{name}.npz", marks=needs_shared, id=name) for name in shared)
    return pytest.mark.parametrize("path", [pytest.param(SAMPLES / f"{sample}.npz", id="sample"), *others])


def read(path):
    with np.load(path) as archive:
        return dict(archive)


@dumps("ultraface_320", "ultraface_320", "ultraface_640")
def test_ultraface(cli, engine, path):
    dump, size = read(path), "640x480" if "640" in path.name else "320x240"
    np.testing.assert_allclose(
        detpost.prior_boxes("ultraface", input_size=size, prior_format="cxcywh"), dump["priors"], 0, 6e-8
    )
    found = cli.table(f"nms {path} --preset ultraface --input-size {size} --engine {engine}")
    images, rows = found["image"].to_numpy(), found["index"].to_numpy()
    np.testing.assert_allclose(corners(found), dump["ref_boxes"][images, rows], 0, 3e-7)
    np.testing.assert_allclose(found["score"], dump["ref_scores"][images, rows, 1], 0, 2e-7)
    for image, (boxes, scores) in enumerate(zip(dump["ref_boxes"], dump["ref_scores"][..., 1], strict=True)):
        expected = reference.limited_nms(boxes, scores, np.zeros(len(boxes)), 0.3, 0.7, top_k_per_image=200)
        # Scores within a rounding of 1 may tie in one softmax and not in the other, and then name another box.
        assert len(rows[images == image]) == len(expected)
        assert len(set(rows[images == image]) - set(expected)) <= len(expected) // 20


@dumps("detr_r50", "detr_r50")
def test_detr(cli, path):
    dump = read(path)
    found = cli.table(f"nms {path} --preset detr --images {path} --score-threshold 0")
    assert found["image"].to_pylist() == dump["image_file"].repeat(100).tolist()
    assert found["label"].to_pylist() == dump["ref_labels"].ravel().tolist()
    np.testing.assert_allclose(found["score"], dump["ref_scores"].ravel(), 2e-6)
    np.testing.assert_allclose(corners(found), dump["ref_boxes"].reshape(-1, 4), 0, 1e-4)


@dumps("ssd_mobilenet_v1", "ssd_mobilenet_v1")
def test_ssd_mobilenet(cli, engine, path):
    dump = read(path)
    found = cli.table(
        f"nms {path} --preset ssd-mobilenet --priors {path}:priors --prior-format cycxhw --engine {engine}"
    )
    assert found["label"].to_pylist() == (dump["ref_det_classes"].ravel() + 1).tolist()
    assert found["score"].to_pylist() == dump["ref_det_scores"].ravel().tolist()
    np.testing.assert_allclose(corners(found)[:, [1, 0, 3, 2]], dump["ref_det_boxes"].reshape(-1, 4), 0, 1e-5)
    np.testing.assert_allclose(detpost.prior_boxes("ssd-mobilenet", prior_format="cycxhw"), dump["priors"], 0, 0.0033)


@dumps("ssd_mobilenet_v1")
def test_the_stored_bytes_of_a_quantised_model_give_the_same_result(cli, path):
    dump = read(path)
    steps = np.diff(np.unique(dump["loc"]))
    scale = float(np.abs(dump["loc"]).max() / np.round(np.abs(dump["loc"]).max() / steps.min()))
    zero = int(np.round(-dump["loc"].min() / scale))
    found = cli.table(
        f"nms loc.npy conf.npy --preset ssd-mobilenet --dequantize boxes={scale},{zero} "
        "--dequantize scores=0.00390625,-128",
        loc=np.round(dump["loc"] / scale + zero).astype(np.uint8),
        conf=(dump["conf"] * 256 - 128).astype(np.int8),
    )
    expected = cli.table(f"nms {path} --preset ssd-mobilenet")
    assert found.select(["label", "score", "index"]) == expected.select(["label", "score", "index"])
    np.testing.assert_allclose(corners(found), corners(expected), 0, 1e-5)


def write_annotations(dump):
    images = [
        {"id": int(Path(name).stem), "file_name": name, "width": width, "height": height}
        for name, (width, height) in zip(dump["image_file"].tolist(), dump["image_wh"].tolist(), strict=True)
    ]
    by_name, boxes = {image["file_name"]: image for image in images}, []
    for row in csv.DictReader((DUMPS / "coco_ground_truth.csv").read_text().splitlines()):
        if image := by_name.get(row["image_file"]):
            cx, cy, w, h = (
                float(row[key]) * image["width" if key in "cxw" else "height"] for key in ("cx", "cy", "w", "h")
            )
            box = {
                "image_id": image["id"],
                "category_id": COCO91[int(row["class_index"])],
                "bbox": [cx - w / 2, cy - h / 2, w, h],
            }
            boxes.append(box | {"id": len(boxes) + 1, "area": w * h, "iscrowd": 0})
    categories = [{"id": number} for number in COCO91]
    Path("truth.json").write_text(
        json.dumps({"info": {}, "images": images, "annotations": boxes, "categories": categories})
    )
    return boxes


YOLOS = [("yolov8n_f16", "yolov8"), ("yolov5n_f16", "yolov5"), ("yolox_nano_f16", "yolox --input-size 416x416")]


@needs_shared
@pytest.mark.parametrize(("name", "preset"), YOLOS)
def test_yolo_boxes_land_on_the_ground_truth(cli, name, preset):
    path = DUMPS / f"{name}.npz"
    dump, line = read(path), f"nms {path} --preset {preset} --score-threshold 0.5"
    plain, mapped = cli.table(line), cli.table(f"{line} --images {path} --clip-boxes none")
    images = plain["image"].to_numpy()
    expected = (corners(plain) - np.tile(dump["pad_xy"][images], 2)) / dump["scale"][images, None]
    np.testing.assert_allclose(corners(mapped), expected, 0, 1e-3)

    truth = write_annotations(dump)
    cli.ok(f"{line} --images {path} --category-ids coco91 -o found.json")
    hits = []
    for found in json.loads(Path("found.json").read_text()):
        own = [box["bbox"] for box in truth if all(box[key] == found[key] for key in ("image_id", "category_id"))]
        sized = np.array([found["bbox"], *own])
        boxes = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]])
        hits.append((reference.iou(boxes[0], boxes[1:]) > 0.5).any())
    assert len(hits) > 10
    assert np.mean(hits) > 0.8


@needs_shared
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_scores_the_coco_output(cli):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    path = DUMPS / "yolov8n_f16.npz"
    write_annotations(read(path))
    cli.ok(f"nms {path} --preset yolov8-val --images truth.json --image-order id --category-ids coco91 -o found.json")
    truth = COCO("truth.json")
    scoring = COCOeval(truth, truth.loadRes("found.json"), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert scoring.stats[0] > 0.3  # YOLOv8n's published mAP is 0.37
