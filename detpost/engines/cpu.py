"""The CPU engine: one walk an image, and strips on several threads for a huge one."""

import numpy as np

from detpost import kernels
from detpost.boxes import Array
from detpost.engines.contract import KEPT, NO_LIMIT, UNDECIDED, Batch, reach_of
from detpost.threads import parallel

HUGE_IMAGE = 50_000  # candidates from which strips pay, through threads and through the cache
STRIP_SIZE = 20_000
# Boxes in reach of a typical kept box up to which sweeping them beats the index. It grows with the width of a vector.
LONGEST_SWEEP = {"avx512": 800, "avx2": 500, "baseline": 200}[kernels.BUILD]
_UNLIMITED = np.array([NO_LIMIT])


class CpuEngine:
    name = "cpu"

    def __init__(self, threads: int, reason: str = "asked for") -> None:
        self.threads, self.reason = threads, reason
        self.seconds: dict[str, float] = {}

    def suppress(self, batch: Batch, best_suppressor: bool = False) -> Array:
        if len(batch.groups) < HUGE_IMAGE or np.diff(batch.offsets).max() < HUGE_IMAGE:
            return _walk(batch, best_suppressor)
        verdicts = []
        limits = np.broadcast_to(batch.image_limits, len(batch.offsets) - 1)
        for start, stop, limit in zip(batch.offsets[:-1], batch.offsets[1:], limits, strict=True):
            image = _part(batch, batch.boxes[start:stop], batch.groups[start:stop])
            # Strips cannot stop at a limit, so they lose to one walk where that ends early.
            spread = stop - start >= HUGE_IMAGE and 8 * min(limit, batch.group_limit) > stop - start
            found = self._in_strips(image, best_suppressor) if spread and batch.variant.eta == 1 else None
            if found is None:
                found = _walk(
                    image._replace(group_limit=batch.group_limit, image_limits=np.array([limit])), best_suppressor
                )
            verdicts.append(np.add(found, start, out=found, where=found >= 0) if start else found)
        return verdicts[0] if len(verdicts) == 1 else np.concatenate(verdicts)

    def _in_strips(self, image: Batch, best_suppressor: bool) -> Array | None:
        """Each strip settles the boxes that no other strip can affect, and one last walk settles the rest.

        Gives None where too much hangs on boxes that lie in two strips.
        """
        count = len(image.groups)
        strip_count, threads = count // STRIP_SIZE + 2, min(self.threads, count // HUGE_IMAGE)
        cuts = _cuts(image, strip_count)
        shares = np.linspace(0, count, threads + 1).astype(int).tolist()
        places = np.zeros((threads, strip_count + 16), np.int64)[:, :strip_count]  # a cache line apart

        def deal(out: tuple[Array, Array] | None) -> None:
            def deal_share(i: int) -> None:
                kernels.active.deal(image.boxes, image.groups, shares[i], shares[i + 1], cuts, places[i], out)

            parallel(deal_share, list(range(threads)), threads)

        deal(None)
        total = int(places.sum())
        if total > 1.2 * count:
            return None
        places[:] = places.T.cumsum().reshape(strip_count, -1).T - places
        edges = [*places[0].tolist(), total]
        positions, shared = np.empty(total, np.int32), np.empty(total, np.uint8)
        deal((positions, shared))
        verdicts = np.full(count, UNDECIDED, np.int32)

        def walk_strip(strip: slice) -> bool:
            part = _part(image, image.boxes.take(positions[strip], axis=0), image.groups.take(positions[strip]))
            found = kernels.active.walk(
                part, reach_of(part), LONGEST_SWEEP, best_suppressor, shared[strip], STRIP_SIZE // 2
            )
            if found is not None:
                kernels.active.gather_verdicts(found, positions[strip], verdicts)
            return found is not None

        if not all(parallel(walk_strip, list(map(slice, edges[:-1], edges[1:])), threads)):
            return None
        # A box that waits only to learn its best suppressor may need any kept box.
        rest = np.flatnonzero((verdicts == UNDECIDED) | ((verdicts == KEPT) & best_suppressor))
        last = _walk(_part(image, image.boxes.take(rest, axis=0), image.groups[rest]), best_suppressor)
        kernels.active.gather_verdicts(last, rest.astype(np.int32), verdicts)
        return verdicts


def _cuts(image: Batch, strip_count: int) -> tuple[int, float, float, float]:
    """Equal strips over the bulk of the boxes, across the axis on which fewer boxes would be cut."""
    sample = image.boxes[:: max(1, len(image.boxes) // 512)].astype(np.float64)
    with np.errstate(all="ignore"):
        starts, sizes = np.sort(sample[:, :2], axis=0), np.sort(sample[:, 2:] - sample[:, :2], axis=0)
        low, high = starts[len(starts) // 100], starts[-1 - len(starts) // 100]
        room = (high - low) / sizes[len(sizes) // 2]
        axis = int(room[1] > room[0])
        per_strip = float(strip_count / (high - low)[axis])
    return (axis, float(low[axis]), per_strip if 0 < per_strip < np.inf else 0, reach_of(image).core_inset)


def _part(batch: Batch, boxes: Array, groups: Array) -> Batch:
    offsets = np.array([0, len(groups)])
    return batch._replace(boxes=boxes, groups=groups, offsets=offsets, group_limit=NO_LIMIT, image_limits=_UNLIMITED)


def _walk(batch: Batch, best_suppressor: bool = False) -> Array:
    verdicts = kernels.active.walk(batch, reach_of(batch), LONGEST_SWEEP, best_suppressor, None, 0)
    assert verdicts is not None  # nothing is shared, so nothing is left undecided
    return verdicts
