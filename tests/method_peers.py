"""Other libraries' soft-NMS, fusion and merging, as functions of corner boxes and scores."""

import numpy as np


def opencv_soft(boxes, scores, sigma=None, threshold=0.5):
    """Rows and new scores. It takes whole-number boxes."""
    import cv2

    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.int32)
    method = cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN if sigma else cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR
    new_scores, rows = cv2.dnn.softNMSBoxes(sized, scores, 0.001, threshold, 0, sigma or 0.5, method)
    return np.ravel(rows), np.ravel(new_scores)


def ensemble_fusion(boxes, scores, labels, models, weights, threshold=0.55):
    """Boxes, scores and labels. It takes boxes inside 0 to 1."""
    from ensemble_boxes import weighted_boxes_fusion

    parts = [[values[models == model] for model in range(len(weights))] for values in (boxes, scores, labels)]
    return weighted_boxes_fusion(*parts, list(weights), threshold, conf_type="box_and_model_avg")


def sahi_groups(boxes, scores, threshold=0.5, metric="IOS", backend="numpy"):
    """Each kept row, and the rows that merge into it."""
    from sahi.postprocess import backends, combine

    backends.set_postprocess_backend(backend)
    return combine.greedy_nmm(np.column_stack([boxes, scores, np.zeros_like(scores)]), metric, threshold)
