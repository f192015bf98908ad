"""Races detpost against its peers: `python -m tests.benchmarks [PART...]`. Exits 1 if a target is missed."""

import argparse
import os
import tempfile
from pathlib import Path

from tests.benchmarks import calls, commands, methods
from tests.benchmarks.timing import Results
from tests.paths import DUMPS

CALLS = {
    "nms": calls.nms,
    "cliffs": calls.cliffs,
    "priors": calls.priors,
    "methods": methods.against_peers,
    "crowded": methods.crowded,
}
PARTS = ("start-up", *commands.WORKLOADS, *CALLS, "tiled")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of: {', '.join(PARTS)}")
parser.add_argument(
    "--folder", type=Path, default=Path(tempfile.gettempdir(), "detpost-bench"), help="keeps 6 GB of built inputs"
)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {min(unknown)}")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

results = Results()
if "start-up" in arguments.parts:
    commands.start_up(results, arguments.folder)
if workloads := [name for name in arguments.parts if name in commands.WORKLOADS]:
    if DUMPS.is_dir():
        commands.run(results, arguments.folder, workloads)
    else:
        print(f"\nSkipped {', '.join(workloads)}: they are built from model dumps in {DUMPS}, which is absent.")
for name in arguments.parts:
    if name in CALLS:
        CALLS[name](results)
if "tiled" in arguments.parts:
    methods.tiled(results, arguments.folder)
results.finish()
