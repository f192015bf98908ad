"""Rebuilds the decoded samples from yolox_nano.npz, with NumPy and pyarrow alone."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent

dump = np.load(HERE / "yolox_nano.npz")
pred = dump["pred"]
cells = [(x, y, stride) for stride in (8, 16, 32) for y in range(416 // stride) for x in range(416 // stride)]
grid = np.array(cells, np.float32)
centers, sizes = (pred[..., :2] + grid[:, :2]) * grid[:, 2:], np.exp(pred[..., 2:4]) * grid[:, 2:]
boxes = np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)
scores = pred[..., 4:5] * pred[..., 5:]
np.save(HERE / "boxes.npy", boxes)
np.save(HERE / "scores.npy", scores)

images, rows, labels = np.nonzero(scores > 0.001)
columns = {"image": dump["image_file"][images], "label": labels, "score": scores[images, rows, labels]}
columns |= dict(zip(("x1", "y1", "x2", "y2"), boxes[images, rows].T, strict=True))
pq.write_table(pa.table(columns), HERE / "detections.parquet")

# The coffee photo's candidates as a tiled run would see them: cut at the edges of overlapping tiles.
TILE, STEP = 320, 96
lines = ["image,label,score,x1,y1,x2,y2,window_xmin,window_ymin"]
for row, label in zip(*np.nonzero(scores[1] > 0.1), strict=True):
    for top in (0, STEP):
        for left in (0, STEP):
            cut = (boxes[1, row] - (left, top, left, top)).clip(0, TILE)
            if (cut[2:] - cut[:2]).min() >= 16:
                sides = ",".join(f"{side:.1f}" for side in cut)
                lines.append(f"coffee.png,{label},{scores[1, row, label]:.4f},{sides},{left},{top}")
(HERE / "tiles.csv").write_text("\n".join(lines) + "\n")
