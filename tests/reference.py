"""The rule, written for reading rather than speed."""

import numpy as np


def iou(box, others):
    with np.errstate(all="ignore"):
        sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
        shared = sides[:, 0] * sides[:, 1]
        areas = (others[:, 2] - others[:, 0]) * (others[:, 3] - others[:, 1])
        return shared / (((box[2] - box[0]) * (box[3] - box[1]) + areas) - shared)


def nms(boxes, scores, labels=None, threshold=0.5):
    kept = []
    for row in np.argsort(-scores, kind="stable"):
        rivals = np.array(kept, int) if labels is None else np.array(kept, int)[labels[kept] == labels[row]]
        if not (iou(boxes[row], boxes[rivals]) > boxes.dtype.type(threshold)).any():
            kept.append(int(row))
    return kept


def first_of_each(rows, keys, limit):
    """The rows that are among the first `limit` with their key."""
    seen = {}
    return [row for row in rows if limit is None or next(seen.setdefault(keys[row], iter(range(10**9)))) < limit]


def limited_nms(boxes, scores, labels, iou_threshold=0.5, score_threshold=None, class_agnostic=False, **limits):
    """`nms` with the settings of `detpost.nms`: thresholds and limits before it, and limits after."""
    rows = np.argsort(-scores, kind="stable").tolist()
    rows = [row for row in rows if labels[row] >= 0]
    rows = [row for row in rows if score_threshold is None or scores[row] > scores.dtype.type(score_threshold)]
    rows = first_of_each(rows, labels, limits.get("top_k_per_class"))[: limits.get("top_k_per_image")]
    rows = np.array(rows, int)
    kept = rows[nms(boxes[rows], scores[rows], None if class_agnostic else labels[rows], iou_threshold)].tolist()
    return first_of_each(kept, labels, limits.get("max_per_class"))[: limits.get("max_per_image")]
