"""The scripts that a capable user would write: `python peer_scripts.py WORKLOAD LIBRARY FOLDER OUTPUT`.

Each maps its input, filters with NumPy, calls the library's NMS for each image, and writes one Parquet file.
The library `none` leaves suppression out, which shows the floor for such a script.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def onnx_operator(folder):
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/nms.onnx")

    def run(boxes, scores, limit, iou, score):
        settings = {"limit": np.array([limit]), "iou": np.float32([iou]), "score": np.float32([score])}
        return session.run(None, {"boxes": boxes[None], "scores": scores[None], **settings})[0]

    return run


def class_wise_nms(library, folder):
    """A function of corner boxes, scores, labels and the IoU threshold that gives kept rows, best first."""
    if library == "none":
        return lambda boxes, scores, labels, iou: np.arange(len(scores) // 3)
    if library == "opencv":
        import cv2

        def opencv(boxes, scores, labels, iou):
            sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
            return np.asarray(cv2.dnn.NMSBoxesBatched(sized, scores, labels.astype(np.int32), 0, iou), np.int64)

        return opencv
    if library == "torchvision":
        import torch
        from torchvision.ops import batched_nms

        return lambda *arrays: batched_nms(*(torch.from_numpy(np.array(a)) for a in arrays[:3]), arrays[3]).numpy()
    if library == "lsnms":
        import lsnms

        return lambda boxes, scores, labels, iou: lsnms.nms(boxes, scores, iou)
    operator = onnx_operator(folder)

    def onnxruntime(boxes, scores, labels, iou):
        present, classes = np.unique(labels, return_inverse=True)
        matrix = np.zeros((len(present), len(scores)), np.float32)
        matrix[classes, np.arange(len(scores))] = scores
        kept = operator(boxes, matrix, len(scores), iou, 0)[:, 2]
        return kept[np.argsort(-scores[kept], kind="stable")]

    return onnxruntime


def corners(centers, sizes):
    return np.hstack([centers - sizes / 2, centers + sizes / 2])


def yolo(name, library, folder):
    nms = class_wise_nms(library, folder)
    for pred in np.load(f"{folder}/{'one' if name == 'one' else 'yolo'}.npy", mmap_mode="r"):
        pred = np.asarray(pred)
        threshold = 0.001 if name == "eval" else 0.25
        rows = np.flatnonzero(pred[4:].max(axis=0) > threshold)
        near = pred[4:, rows].T
        picks, labels = np.nonzero(near > threshold) if name == "eval" else (np.arange(len(rows)), near.argmax(axis=1))
        rows, scores = rows[picks], near[picks, labels]
        boxes = corners(pred[:2, rows].T, pred[2:4, rows].T)
        kept = nms(boxes, scores, labels, 0.7)[:300] if len(rows) else rows
        yield labels[kept], scores[kept], boxes[kept], rows[kept]


def ssd(name, library, folder):
    operator = None if library == "none" else onnx_operator(folder)
    priors = np.load(f"{folder}/ssd_priors.npy")
    for loc, conf in zip(
        *(np.load(f"{folder}/ssd_{part}.npy", mmap_mode="r") for part in ("loc", "conf")), strict=True
    ):
        centers = loc[:, :2] * np.float32(0.1) * priors[:, 2:] + priors[:, :2]
        boxes = corners(centers, np.exp(loc[:, 2:] * np.float32(0.2)) * priors[:, 2:])
        by_class = np.ascontiguousarray(conf[:, 1:].T)
        labels, rows = operator(boxes, by_class, 200, 0.45, 0.01)[:, 1:].T if operator else np.nonzero(by_class > 0.01)
        best = np.lexsort((labels, rows, -by_class[labels, rows]))[:200]
        labels, rows = labels[best], rows[best]
        yield labels + 1, by_class[labels, rows], boxes[rows][:, [1, 0, 3, 2]], rows


def retinanet(name, library, folder):
    """torchvision's own post-processing, without building the network."""
    from types import SimpleNamespace

    import torch
    from torchvision.models.detection import _utils, image_list, retinanet

    generator, maps = retinanet._default_anchorgen(), (100, 50, 25, 13, 7)
    images = image_list.ImageList(torch.empty(1, 3, 800, 800), [(800, 800)])
    counts = [9 * side * side for side in maps]
    anchors = generator(images, [torch.empty(1, 1, side, side) for side in maps])[0].split(counts)
    model = SimpleNamespace(
        score_thresh=0.05,
        topk_candidates=1000,
        nms_thresh=0.5,
        detections_per_img=300,
        box_coder=_utils.BoxCoder((1.0, 1.0, 1.0, 1.0)),
    )
    for loc, conf in zip(
        *(np.load(f"{folder}/retina_{part}.npy", mmap_mode="c") for part in ("loc", "conf")), strict=True
    ):
        heads = {"bbox_regression": loc, "cls_logits": conf}
        heads = {key: torch.from_numpy(values[None]).split(counts, dim=1) for key, values in heads.items()}
        (found,) = retinanet.RetinaNet.postprocess_detections(model, heads, [anchors], [(800, 800)])
        yield (
            found["labels"].numpy(),
            found["scores"].numpy(),
            found["boxes"].numpy(),
            np.zeros(len(found["labels"]), int),
        )


def scene(name, library, folder):
    boxes, scores = (np.load(f"{folder}/scene_{part}.npy") for part in ("boxes", "scores"))
    kept = class_wise_nms(library, folder)(boxes, scores, None, 0.5).astype(np.int64)
    yield np.zeros_like(kept), scores[kept], boxes[kept], kept


def arrow(values):
    """`pyarrow.array` would import pandas where that is installed."""
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def table(library, folder):
    nms = class_wise_nms(library, folder)
    rows = pq.ParquetFile(f"{folder}/table.parquet").read()
    columns = {name: np.from_dlpack(rows[name].combine_chunks()) for name in rows.column_names}
    boxes = np.column_stack([columns[name] for name in ("x1", "y1", "x2", "y2")])
    edges = [0, *(np.flatnonzero(np.diff(columns["image"])) + 1).tolist(), len(boxes)]
    images = map(slice, edges[:-1], edges[1:])
    kept = np.concatenate([i.start + nms(boxes[i], columns["score"][i], columns["label"][i], 0.5) for i in images])
    return {name: values[kept] for name, values in columns.items()} | {"index": kept}


def main(name, library, folder, output):
    if name == "table":
        columns = table(library, folder)
    else:
        found = list({"ssd": ssd, "scene": scene, "retinanet": retinanet}.get(name, yolo)(name, library, folder))
        labels, scores, boxes, rows = map(np.concatenate, zip(*found, strict=True))
        columns = {"image": np.repeat(np.arange(len(found)), [len(image[0]) for image in found])}
        columns |= {
            "label": labels,
            "score": scores,
            **dict(zip(("x1", "y1", "x2", "y2"), boxes.T, strict=True)),
            "index": rows,
        }
    written = pa.Table.from_arrays(list(map(arrow, columns.values())), list(columns))
    pq.write_table(written, output, use_dictionary=["image", "label"])


if __name__ == "__main__":
    main(*sys.argv[1:])
