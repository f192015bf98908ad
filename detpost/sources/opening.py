"""From the inputs named on the command line to a source."""

from detpost.errors import UsageError
from detpost.io import arrays
from detpost.settings import Settings
from detpost.sources.base import Source

_FILE_SETTINGS = ("preset", "valid_count", "max_per_image", "priors", "images", "class_names", "category_ids")


def open_source(
    inputs: list[str], named: dict[str, str], settings: Settings, threads: int, coco: bool = False
) -> tuple[Source, list[str]]:
    """Gives the source, and every file that it reads."""
    if not inputs and not named:
        raise UsageError("there is no input. Name a boxes and a scores array, packed rows, or a table")
    others = [value for name in _FILE_SETTINGS if isinstance(value := getattr(settings, name), str)]
    read = [arrays.path_of(name) for name in (*inputs, *named.values(), *others)]
    are_arrays = [arrays.is_array_file(name) for name in inputs]
    if all(are_arrays):
        from detpost.sources.arrays import ArraySource
        from detpost.sources.files import dump_files

        return ArraySource(dump_files(inputs, named, settings), settings, threads, coco), read
    if any(are_arrays) or named:
        raise UsageError(
            f"{inputs[are_arrays.index(False)]} is not an .npy or .npz file, but other inputs are. Run them apart"
        )
    from detpost.io import tables
    from detpost.sources.tables import TableSource

    return TableSource(tables.open_table(inputs[0]), settings, coco), read
