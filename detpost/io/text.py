"""Reading small text files whole."""

from typing import Any

from detpost.errors import DataError


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}. Check the path") from None
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8") from None


def read_lines(path: str) -> list[str]:
    """The lines, where a line's number is its meaning: blank ones may only come last."""
    lines = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if "" in lines:
        raise DataError(f"{path}: line {lines.index('') + 1} is blank, which would shift the rest. Remove or fill it")
    return lines


def read_json(path: str) -> Any:
    import json

    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). Export it again") from None
