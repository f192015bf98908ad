from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "samples"
SHARED = ROOT.parent / "shared"
DUMPS = SHARED / "dumps"

needs_shared = pytest.mark.skipif(
    not (SHARED / "conformance").is_dir(),
    reason="needs the conformance vectors and model dumps in ../shared, which are not distributed",
)
