"""CPU kernels. The modules here are Cython source, which setup.py compiles once per instruction set.

Uncompiled they would compute in double and keep other rows, so they are never imported as they are.
Call them through `active`; `_baseline.pyi` is their typed face.
"""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from detpost.errors import EngineError

_FEATURES_NEEDED = {"avx512": ("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"), "avx2": ("AVX2",), "baseline": ()}


def supported_builds() -> list[str]:
    """The builds this processor can run, fastest first."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, needed in _FEATURES_NEEDED.items() if all(map(features.get, needed))]


def load(build: str) -> ModuleType:
    if build not in supported_builds():
        raise EngineError(f"DETPOST_CPU is {build!r}; set it to one of {', '.join(supported_builds())}")
    try:
        return importlib.import_module(f"detpost.kernels._{build}")
    except ModuleNotFoundError as error:
        raise EngineError(
            f"the kernels in {os.path.dirname(__file__)} are not compiled. "
            "Run Python from outside the source folder, or install it with `pip install -e .`"
        ) from error


BUILD = os.environ.get("DETPOST_CPU") or supported_builds()[0]

if TYPE_CHECKING:
    from detpost.kernels import _baseline

    active = _baseline
else:
    active = load(BUILD)
