"""Prior boxes, small enough to check by hand, and what is refused."""

from pathlib import Path

import numpy as np
import pytest

import detpost
from detpost import presets
from detpost.priors import grids

ONE_CELL = {"input_size": (1, 1), "feature_size": (1, 1), "min_sizes": 4, "max_sizes": 9, "prior_format": "cxcywh"}
ROWS = {
    "yolov5": 25200, "yolov8": 8400, "yolov8-val": 8400, "yolox": 8400, "ssd300": 8732, "ssd512": 24564,
    "ssd300-torchvision": 8732, "ssdlite320": 3234, "ssd-mobilenet": 1917, "retinanet": 120087, "retinaface": 16800,
    "ultraface": 4420, "blazeface": 896,
}  # fmt: skip


def test_the_order_within_a_cell():
    def sizes(**settings):
        return detpost.prior_boxes(**ONE_CELL, aspect_ratios=[4], flip=True, **settings)[:, 2:].tolist()

    assert sizes() == [[4, 4], [8, 2], [2, 8], [6, 6]]
    assert sizes(min_max_aspect_ratios_order=True) == [[4, 4], [6, 6], [8, 2], [2, 8]]


def test_a_grid_that_is_not_square(cli):
    found = cli.columns("priors --input-size 64x32 --feature-size 2x1 --min-sizes 16,8 --prior-format cxcywh")
    assert (found["row"], found["column"]) == ([0] * 4, [0, 0, 1, 1])
    assert (found["cx"], found["cy"]) == ([0.25, 0.25, 0.75, 0.75], [0.5] * 4)
    assert (found["w"], found["h"]) == ([0.25, 0.125] * 2, [0.5, 0.25] * 2)


def test_every_preset_with_a_grid_has_its_models_row_count_on_every_engine(engine):
    assert {name for name in presets.names() if presets.load(name).grid} == set(ROWS)
    for name, rows in ROWS.items():
        size = (64, 96) if name == "retinanet" else presets.load(name).settings["input_size"]
        assert detpost.prior_boxes(name).shape == (rows, 4)
        assert np.array_equal(
            detpost.prior_boxes(name, input_size=size, engine=engine), detpost.prior_boxes(name, input_size=size)
        )


def test_mediapipe_and_retinaface_by_their_formulas(cli):
    blaze = detpost.prior_boxes("blazeface", prior_format="cxcywh")
    assert blaze[[0, 1, 2, 511, 512, 517, 518]].tolist() == [
        [x, y, 1, 1]
        for x, y in [(1 / 32,) * 2] * 2 + [(3 / 32, 1 / 32), (31 / 32,) * 2] + [(1 / 16,) * 2] * 2 + [(3 / 16, 1 / 16)]
    ]
    assert len(detpost.prior_boxes("blazeface", input_size="192x192")) == 2016  # the palm model
    expected = [
        ((x + 0.5) * step / 100, (y + 0.5) * step / 50, size / 100, size / 50)
        for step, sizes in ((8, (16, 32)), (16, (64, 128)), (32, (256, 512)))
        for y in range(-(-50 // step))
        for x in range(-(-100 // step))
        for size in sizes
    ]
    assert np.array_equal(
        detpost.prior_boxes("retinaface", input_size="100x50", prior_format="cxcywh"), np.float32(expected)
    )


def test_tables_say_where_each_prior_lies(cli):
    found = cli.table("priors --preset ssd300")
    assert np.bincount(found["level"]).tolist() == [5776, 2166, 600, 150, 36, 4]
    assert [found[name][5776 + 6 * 20].as_py() for name in ("level", "row", "column")] == [1, 1, 1]
    assert np.array_equal(cli.array("priors --preset ssd300"), detpost.prior_boxes("ssd300"))


def test_callers_cannot_spoil_each_others_priors():
    detpost.prior_boxes("ssd300")[:] = 0
    assert detpost.prior_boxes("ssd300").any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input-size 9x9 --feature-size 1x1 --min-sizes 3,4 --max-sizes 5", "2 min sizes but 1 max sizes"),
        ("--input-size 9x9 --feature-size 1x1 --min-sizes 3 --max-sizes 3", "must be above its min size"),
        ("--input-size 9x9 --feature-size 9000000000x9000000 --min-sizes 3", "too many for memory"),
        ("--preset retinanet --input-size 100000x100000", "too many for memory"),
        ("--feature-size 1x1 --min-sizes 3", "--input-size"),
        ("--preset ssd300 --input-size 64x64", "larger --input-size"),
        ("--preset ssd300 --min-sizes 3", "has its own levels"),
        ("--preset detr", "detr has no priors"),
        ("--input-size 300", "2 values joined by 'x'"),
        ("--preset mine.toml", "unexpected keyword argument 'sises'"),
    ],
)
def test_bad_settings(cli, options, message):
    Path("mine.toml").write_text(presets.source("ultraface").replace("\nsizes", "\nsises"))
    assert message in cli.error(f"priors {options} -o out.npy", 2)


def test_every_model_preset_says_what_it_is(cli):
    listed = cli.ok("presets").stdout
    for settings in grids.model_presets():
        assert settings.preset in listed and settings.bundle.description and settings.box_units
