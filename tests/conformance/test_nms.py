"""Other systems' NMS, row for row, on every engine. docs/compatibility.md lists the departures asserted here."""

import numpy as np
import pytest

import detpost
from tests import reference
from tests.conformance.vectors import vectors
from tests.running import corners, flags


@vectors("torchvision_nms")
def test_torchvision_nms(engine, name, params, data):
    def run():
        settings = {"preset": "torchvision", "iou_threshold": params["iou_threshold"], "engine": engine}
        return detpost.nms(data["in_boxes"], data["in_scores"], **settings)

    refusal = {"nan_scores": "NaN", "nan_boxes": "not finite", "negative_threshold": "from 0 to 1"}.get(name)
    if refusal:
        with pytest.raises(detpost.DetpostError, match=refusal):
            run()
    else:
        assert run().tolist() == data["out_keep"].tolist()


@vectors("torchvision_batched")
def test_torchvision_batched_nms(engine, name, params, data):
    arrays = data["in_boxes"], data["in_scores"], data["in_idxs"]
    settings = {"preset": "torchvision", "iou_threshold": params["iou_threshold"], "engine": engine}
    assert detpost.nms(*arrays, order="class", **settings).tolist() == data["out_keep_per_class"].tolist()
    if name not in ("ties_large", "ulp", "negative_coords", "huge_offset"):  # its class shift, and its unstable sort
        assert detpost.nms(*arrays, **settings).tolist() == data["out_keep"].tolist()


def onnx_line(params, **settings):
    return "nms boxes.npy scores.npy --preset onnx --emit indices " + flags(
        max_per_class=max(params.get("max_output_boxes_per_class", 0), 0),
        iou_threshold=params.get("iou_threshold", 0),
        score_threshold=params.get("score_threshold"),
        box_format="cxcywh" if params.get("center_point_box") else None,
        **settings,
    )


@vectors("onnxruntime_nms", "onnx_node")
def test_onnx(cli, engine, name, params, data):
    line, expected = onnx_line(params, engine=engine), data["out_selected_indices"]
    inputs = {"boxes": data["in_boxes"], "scores": data["in_scores"]}
    if name.startswith("nan_"):
        assert "--invalid drop" in cli.error(line, **inputs)
        line += " --invalid drop"
    found = cli.array(line, **inputs)
    assert found.dtype == np.int64
    if name == "nan_boxes":  # onnxruntime keeps them
        assert np.isfinite(data["in_boxes"][found[:, 0], found[:, 2]]).all()
    else:
        assert found.tolist() == expected.tolist()


@vectors("tvm_all_class", leave_out=["iou_0", "negative_scores"])
def test_tvm_all_class(cli, engine, name, params, data):
    line = onnx_line(params, engine=engine, at_threshold="drop")
    assert (
        cli.array(line, boxes=data["in_boxes"], scores=data["in_scores"]).tolist()
        == data["out_selected_indices"].tolist()
    )


@vectors("tvm_nms")
def test_tvm(cli, engine, name, params, data):
    fields = [f"extra{place}" for place in range(data["in_data"].shape[2])]
    fields[params["score_index"]] = "score"
    fields[params["coord_start"] : params["coord_start"] + 4] = "x1", "y1", "x2", "y2"
    if params["id_index"] >= 0:
        fields[params["id_index"]] = "label"
    line = "nms rows.npy --preset tvm --emit padded " + flags(
        fields=",".join(fields),
        score_threshold=max(params["score_threshold"], 0),  # its NMS takes only positive scores
        iou_threshold=params["iou_threshold"],
        class_agnostic=params["force_suppress"],
        top_k_per_image=params["top_k"] if params["top_k"] > 0 else None,
        max_per_image=params["max_output_size"] if params["max_output_size"] > 0 else None,
        engine=engine,
    )
    found = cli.array(line, "npz", rows=data["in_data"])
    if name == "exact_0":  # at a threshold of 0, TVM lets disjoint boxes suppress each other
        label, score, boxes = data["in_data"][0, :, 0], data["in_data"][0, :, 1], data["in_data"][0, :, 2:]
        assert found["indices"][0, : found["count"][0]].tolist() == reference.nms(boxes, score, label, 0)
        return
    length = found["rows"].shape[1]
    assert found["count"].tolist() == data["out_box_count"].ravel().tolist()
    assert np.array_equal(found["indices"], data["out_box_indices"][:, :length])
    assert np.array_equal(found["rows"], data["out_data_invalid_to_bottom"][:, :length])


@vectors("ultralytics_nms", leave_out=["max_det_minus1", "offset_rounding", "offset_collision"])
def test_ultralytics(cli, engine, name, params, data):
    pred = data["in_prediction"]
    extra = pred.shape[1] - 4 - params["nc"] if params["nc"] else 0
    line = "nms pred.npy --preset yolov8 " + flags(
        fields=f"cx,cy,w,h,scores,extra:{extra}" if extra else None,
        score_threshold=params["conf_thres"],
        iou_threshold=params["iou_thres"],
        classes=params["classes"] and ",".join(map(str, params["classes"])),
        class_agnostic=params["agnostic"],
        multi_label=params["multi_label"],
        max_per_image=params["max_det"],
        top_k_per_image=params["max_nms"],
        engine=engine,
    )
    found = cli.columns(line, pred=pred)
    assert found["index"] == data["out_index"].tolist()
    assert np.bincount(np.array(found["image"], int), minlength=len(pred)).tolist() == data["out_count"].tolist()
    rows = np.column_stack([corners(found), found["score"], found["label"], *([found["extra"]] if extra else [])])
    assert np.array_equal(rows, data["out_rows"])


@vectors("paddle_nms", leave_out=["flipped", "plus1_flipped", "zero_area", "area_overflow"])
def test_paddle(cli, engine, name, params, data):
    line = "nms boxes.npy scores.npy --preset paddle " + flags(
        score_threshold=params["score_threshold"],
        iou_threshold=params["nms_threshold"],
        top_k_per_class=params["nms_top_k"] if params["nms_top_k"] >= 0 else None,
        max_per_image=params["keep_top_k"] if params["keep_top_k"] >= 0 else None,
        background=params["background_label"] if params["background_label"] >= 0 else None,
        plus_one=not params["normalized"],
        eta=params["nms_eta"],
        engine="auto" if name == "eta" else engine,
    )
    found = cli.columns(line, boxes=data["in_bboxes"], scores=data["in_scores"])
    if name == "top_k_ties":  # at the limit, Paddle prefers the lower class and detpost the lower row
        assert sorted(found["score"]) == sorted(data["out_out"][:, 1].tolist())
        return
    places = np.array(found["image"], int) * data["in_bboxes"].shape[1] + np.array(found["index"], int)
    assert places.tolist() == data["out_index"].ravel().tolist()
    assert np.array_equal(
        np.column_stack([found["label"], found["score"], corners(found)]), data["out_out"].reshape(-1, 6)
    )
