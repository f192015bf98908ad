"""The launch sequence of suppress.cu, for ordered boxes that are on the device."""

import numpy as np

from detpost.boxes import Array
from detpost.engines.contract import SKIPPED, Batch, reach_of
from detpost.engines.gpu import device
from detpost.engines.gpu.device import DeviceArray, kernel, launch

WINDOW = 16_384  # boxes that are compared pair by pair; what lies before them is found through the index
_INDEX_WORDS = 6 + 64 * 64  # struct Index
_COUNTED = 1  # its `counted`


def decide(batch: Batch, best_suppressor: bool = False) -> DeviceArray:
    """Verdicts for a batch whose boxes and groups are on the device. The launches may still be running."""
    offsets = batch.offsets
    count, images = len(batch.groups), len(offsets) - 1
    long_images = ([0] if count > WINDOW else []) if images == 1 else np.flatnonzero(np.diff(offsets) > WINDOW).tolist()
    # A ticket for each stretch of short images follows the verdicts.
    state = device.minus_ones(count + len(long_images) + 1)
    device_offsets = device.cupy().asarray(offsets) if images > 1 else None
    defines = (
        ("WIDE",) * (batch.boxes.itemsize == 8) + ("IOS",) * batch.variant.ios + ("PLUS_ONE",) * batch.variant.plus_one
    )
    start = 0
    for stretch, image in enumerate([*long_images, images]):
        stop = int(offsets[image])
        launch(
            kernel("suppress", "decide_images", *defines), 32 * (stop - start), batch.boxes, batch.groups, state,
            state[count + stretch :], device_offsets, images, start, stop, batch.threshold,
        )  # fmt: skip
        if image < images:
            start = int(offsets[image + 1])
            limit = int(batch.image_limits[image % len(batch.image_limits)])
            _decide_long_image(batch, state, stop, start, limit, best_suppressor, defines)
    return state[:count]


def _decide_long_image(
    batch: Batch, verdicts: Array, origin: int, end: int, limit: int, best: bool, defines: tuple[str, ...]
) -> None:
    count = end - origin
    bucket_bits = count.bit_length()
    ticket, index, heads = map(device.minus_ones, (1, _INDEX_WORDS, 1 << bucket_bits))
    links, listed = device.cupy().empty(count, "int32"), device.cupy().empty(count, "int32")
    group_counts = device.minus_ones(batch.group_count) if batch.group_limit < count else None
    least_ratio, core_inset, *_ = reach_of(batch)
    half_core = (0.5 - core_inset) * (1 + 1e-9)  # boxes that only touch must still meet
    common = (
        batch.boxes,
        batch.groups,
        verdicts,
        ticket,
        index,
        heads,
        links,
        listed,
        group_counts,
        bucket_bits,
        origin,
    )
    decide_window, file_kept = (
        kernel("suppress", "decide_window", *defines),
        kernel("suppress", "file_kept", *defines),
    )
    for window, start in enumerate(range(origin, end, WINDOW), 1):
        stop = min(start + WINDOW, end)
        launch(
            decide_window, 32 * (stop - start), *common, start, stop, batch.group_limit, limit, int(best),
            batch.threshold, least_ratio, half_core,
        )  # fmt: skip
        if stop == end:
            return
        launch(file_kept, stop - start, *common, start, stop, batch.group_limit, half_core)
        # Windows past the limit do nothing. Asking waits for the device, so it is done ever more rarely.
        if limit < count and window.bit_count() == 1 and index[_COUNTED : _COUNTED + 1].get()[0] + 1 >= limit:
            verdicts[stop:end].fill(SKIPPED)
            return
