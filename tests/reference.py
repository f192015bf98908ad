"""The rule, written for reading rather than speed."""

import numpy as np


def iou(box, others, overlap="iou", plus_one=False):
    with np.errstate(all="ignore"):
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        shared = np.where(sides < 0, 0, sides + plus_one).prod(axis=1)
        area, areas = (box[2:] - box[:2] + plus_one).prod(), (others[:, 2:] - others[:, :2] + plus_one).prod(axis=1)
        return shared / (np.minimum(area, areas) if overlap == "ios" else (area + areas) - shared)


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


def groups(boxes, scores, labels, threshold, overlap="iou", plus_one=False, eta=1):
    """Each kept row, with itself and the rows for which it is the best suppressor."""
    found, real = {}, boxes.dtype.type
    thresholds = dict.fromkeys(labels.tolist(), real(threshold))
    for row in np.argsort(-scores, kind="stable").tolist():
        rivals = np.array([kept for kept in found if labels[kept] == labels[row]], int)
        over = rivals[iou(boxes[row], boxes[rivals], overlap, plus_one) > thresholds[labels[row]]]
        found.setdefault(int(over[0]) if len(over) else row, []).append(row)
        if not len(over) and thresholds[labels[row]] > 0.5:
            thresholds[labels[row]] *= real(eta)
    return found


def soft_nms(boxes, scores, labels, threshold, sigma):
    alive, scores, kept = np.argsort(-scores, kind="stable"), scores.copy(), []
    while len(alive := alive[scores[alive] > scores.dtype.type(0.001)]):
        kept.append(int(best := alive[scores[alive].argmax()]))
        alive = alive[alive != best]
        overlaps = np.nan_to_num(iou(boxes[best], boxes[alive])) * (labels[alive] == labels[best])
        wide = overlaps.astype(float)
        scores[alive] *= np.exp(-wide * wide / sigma) if sigma else np.where(overlaps > threshold, 1 - wide, 1)
    return kept, scores[kept]


def fusion(boxes, scores, labels, models, weights, threshold):
    """The box, score and size of each cluster, by its first row."""
    weighted, clusters, fused = scores * weights[models].astype(float), {}, boxes.copy()
    by_score = np.argsort(-scores, kind="stable")
    for row in by_score[np.argsort(-weighted[by_score], kind="stable")].tolist():
        rivals = np.array([first for first in clusters if labels[first] == labels[row]], int)
        overlaps = np.nan_to_num(iou(boxes[row], fused[rivals]))
        first = int(rivals[overlaps.argmax()]) if (overlaps > threshold).any() else row
        (rows := clusters.setdefault(first, [])).append(row)
        if first != row and weighted[rows].any():
            fused[first] = (weighted[rows, None] * boxes[rows]).cumsum(axis=0)[-1] / weighted[rows].cumsum()[-1]

    def score(rows):
        return (
            np.average(scores[rows], 0, weights[models[rows]]) * weights[np.unique(models[rows])].sum() / weights.sum()
        )

    return {first: (fused[first], score(rows), len(rows)) for first, rows in clusters.items()}
