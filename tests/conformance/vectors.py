"""The conformance vectors: seeded inputs with the outputs of the real implementations."""

import json

import numpy as np
import pytest

from tests.paths import SHARED, needs_shared

FOLDER = SHARED / "conformance"


def vectors(*operators, leave_out=()):
    """Parametrizes a test by `name`, `params` and `data`."""
    if not FOLDER.is_dir():
        return needs_shared
    cases = [case for case in json.loads((FOLDER / "cases.json").read_text()) if case["id"].split("/")[0] in operators]
    assert {case["id"].split("/")[0] for case in cases} == set(operators)
    assert set(leave_out) <= {case["id"].split("/")[1] for case in cases}
    chosen = []
    for case in cases:
        if (name := case["id"].split("/")[1]) not in leave_out:
            with np.load(FOLDER / case["file"]) as data:
                chosen.append(pytest.param(name, case["params"] | {"atol": case["atol"]}, dict(data), id=case["id"]))
    return pytest.mark.parametrize(("name", "params", "data"), chosen)
