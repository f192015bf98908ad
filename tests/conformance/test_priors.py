"""Other systems' priors, bit for bit, and their decoders."""

import json
from pathlib import Path

import numpy as np

import detpost
from tests.conformance.vectors import vectors
from tests.running import corners, flags


def from_grid(size_hw, maps_hw, prior_format="xyxy", engine="cpu", **grid):
    grid["feature_sizes"] = [sides[::-1] for sides in maps_hw]
    Path("grid.toml").write_text("[grid]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in grid.items()))
    return detpost.prior_boxes("grid.toml", input_size=size_hw[::-1], prior_format=prior_format, engine=engine)


@vectors("paddle_priors")
def test_paddle(cli, engine, name, params, data):
    if "levels" in params:
        levels, first = params["levels"], params["levels"][0]
        lists = {key: [level[key] for level in levels] for key in ("min_sizes", "max_sizes", "aspect_ratios", "steps")}
        same = {key: first[key] for key in ("flip", "clip", "offset", "min_max_aspect_ratios_order")}
        maps = [level["input_hw"] for level in levels]
        found = from_grid(first["image_hw"], maps, engine=engine, generator="paddle", **lists, **same)
        assert np.array_equal(found, data["out_boxes"])
        return
    lists = {key: ",".join(map(str, params[key])) or None for key in ("min_sizes", "max_sizes", "aspect_ratios")}
    line = "priors " + flags(
        input_size="{1}x{0}".format(*params["image_hw"]),
        feature_size="{1}x{0}".format(*params["input_hw"]),
        steps="{}x{}".format(*params["steps"]),
        variances=",".join(map(str, params["variance"])),
        engine=engine,
        **lists,
        **{key: params[key] for key in ("flip", "clip", "offset", "min_max_aspect_ratios_order")},
    )
    found = cli.array(line, "npz")
    for key in ("boxes", "variances"):
        assert found[key].dtype == np.float32
        np.testing.assert_allclose(found[key], data[f"out_{key}"].reshape(-1, 4), 0, 1e-6 if name == "float64" else 0)


@vectors("paddle_priors")
def test_caffe_presets_are_paddles_ssd_in_caffes_order(name, params, data):
    preset, tolerance = {"ssd300_caffe_order": ("ssd300", 2e-7), "ssd512_caffe_order": ("ssd512", 1.5e-3)}.get(
        name, (0, 0)
    )
    if preset:  # Caffe works in double, and cuts SSD512's sizes by up to 0.84 of 512 px
        np.testing.assert_allclose(detpost.prior_boxes(preset), data["out_boxes"], 0, tolerance)


@vectors("mxnet_priors")
def test_mxnet_and_tvm(cli, name, params, data):
    grid = {"sizes": [params["sizes"]], "aspect_ratios": [params["ratios"]], "clip": params["clip"]}
    grid |= {"steps": [params["steps"][::-1]], "offset": params["offsets"][::-1]}
    assert np.array_equal(from_grid([1, 1], [params["data_hw"]], generator="mxnet", **grid), data["out_boxes"][0])
    by_tvm = from_grid([1, 1], [params["data_hw"]], generator="tvm", **grid)
    assert np.array_equal(by_tvm, data["out_boxes"][0]) == (params["ratios"][0] == 1)


@vectors("torchvision_priors")
def test_torchvision(cli, name, params, data):
    grid = {key: value for key, value in params.items() if key not in ("image_size", "grid_sizes", "atol")}
    generator = "anchor" if "sizes" in params else "default-box"
    assert np.array_equal(
        from_grid(params["image_size"], params["grid_sizes"], generator=generator, **grid), data["out_boxes"]
    )
    if preset := {"ssd300_vgg16": "ssd300-torchvision", "ssdlite320": name}.get(
        name, "retinanet" * ("retinanet" in name)
    ):
        assert np.array_equal(detpost.prior_boxes(preset, input_size=params["image_size"][::-1]), data["out_boxes"])


@vectors("ultralytics_grid", leave_out=["dist2bbox"])
def test_ultralytics_grid(name, params, data):
    found = detpost.prior_boxes(
        "yolov8", input_size=[8 * side for side in params["feats_hw"][0][::-1]], prior_format="cxcywh"
    )
    assert np.array_equal(found[:, :2] / found[:, 2:], data["out_anchor_points"])
    assert np.array_equal(found[:, 2:3], data["out_stride_tensor"])


def decoded(cli, options, offsets, priors):
    line = f"nms offsets.npy scores.npy --priors priors.npy --iou-threshold 1 --flipped keep --order input {options}"
    return corners(cli.table(line, offsets=offsets, scores=np.ones(offsets.shape[:-1], np.float32), priors=priors))


@vectors("ultralytics_grid", leave_out=["yolov8_640", "yolov8_96x160"])
def test_ultralytics_distances(cli, name, params, data):
    priors = np.hstack([data["in_anchor_points"], np.ones_like(data["in_anchor_points"])])
    found = decoded(cli, "--decode distance --prior-format cxcywh", data["in_distance"], priors)
    assert np.array_equal(
        np.hstack([(found[:, :2] + found[:, 2:]) / 2, found[:, 2:] - found[:, :2]]), data["out_boxes"]
    )


@vectors("paddle_decode")
def test_paddle_decode(cli, name, params, data):
    options = flags(variances=",".join(map(str, params["prior_box_var"])), plus_one=not params["box_normalized"])
    found = decoded(cli, options, data["in_target_box"], data["in_prior_box"])
    np.testing.assert_allclose(found, data["out_boxes"].reshape(-1, 4), 0, params["atol"])


@vectors("torchvision_decode")
def test_torchvision_decode(cli, name, params, data):
    options = flags(
        variances=",".join(str(1 / weight) for weight in params["weights"]), max_log_size=params["bbox_xform_clip"]
    )
    np.testing.assert_allclose(
        decoded(cli, options, data["in_rel_codes"], data["in_boxes"]), data["out_boxes"], 0, params["atol"]
    )
