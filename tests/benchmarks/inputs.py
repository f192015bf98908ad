"""Building the whole-command workloads, by repeating real dumps."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from detpost.workloads import scene
from tests.onnx_nms import model_bytes
from tests.paths import DUMPS


def _repeated(path, array, images):
    out = np.lib.format.open_memmap(path, "w+", np.float32, (images, *array.shape[1:]))
    for start in range(0, images, len(array)):
        out[start : start + len(array)] = array[: images - start]
    out.flush()


def _table(path, pred, rows):
    """The (box, class) pairs above 0.001, jittered anew for each repeat, with each image's rows together."""
    images, places, labels = np.nonzero(pred[:, 4:].transpose(0, 2, 1) > 0.001)
    repeats, pick = np.divmod(np.arange(rows), len(images))
    random = np.random.default_rng(0)
    boxes = pred[images, :4, places][pick] * random.normal(1, 0.002, (rows, 4)).astype(np.float32)
    scores = pred[images, 4 + labels, places][pick] * random.uniform(0.95, 1, rows).astype(np.float32)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    columns = {"image": repeats * len(pred) + images[pick], "label": labels[pick], "score": scores}
    pq.write_table(pa.table(columns | dict(zip(("x1", "y1", "x2", "y2"), corners.T, strict=True))), path)


def _retinanet(folder, images=32, rows=120_087):
    """Logits around the head's initial prior of 1%, with a few thousand above the threshold in each image."""
    random = np.random.default_rng(0)
    conf = random.normal(-6.5, 0.9, (4, rows, 91)).astype(np.float32)
    for image in conf:
        for start in random.integers(rows - 60, size=60):
            image[start : start + 60, random.integers(91)] = random.normal(-1.5, 1.5, 60)
    _repeated(folder / "retina_conf.npy", conf, images)
    _repeated(folder / "retina_loc.npy", random.normal(0, 0.2, (4, rows, 4)), images)


def build(folder):
    if (folder / "nms.onnx").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    pred = np.load(DUMPS / "yolov8n_f16.npz")["pred"].astype(np.float32)
    np.save(folder / "one.npy", pred[:1])
    _repeated(folder / "yolo.npy", pred, 1024)
    _table(folder / "table.parquet", pred, 10_000_000)
    ssd = np.load(DUMPS / "ssd_mobilenet_v1.npz")
    np.save(folder / "ssd_priors.npy", ssd["priors"])
    for part in ("loc", "conf"):
        _repeated(folder / f"ssd_{part}.npy", ssd[part], 1024)
    for part, array in zip(("boxes", "scores"), scene(2_000_000), strict=True):
        np.save(folder / f"scene_{part}.npy", array)
    _retinanet(folder)
    (folder / "nms.onnx").write_bytes(model_bytes())  # last, since it marks the folder as complete
