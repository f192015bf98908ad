"""Output formats, the report, and never harming a file."""

import csv
import datetime
import io
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from detpost.cli import terminal
from tests.paths import SAMPLES
from tests.running import A2, A, Z, boxes_table, corners

SAMPLE = f"nms {SAMPLES}/boxes.npy {SAMPLES}/scores.npy --score-threshold 0.01"


def read_back(kind, path):
    if kind in ("csv", "jsonl"):
        lines = Path(path).read_text().splitlines()
        rows = list(csv.DictReader(lines) if kind == "csv" else map(json.loads, lines))
        return {name: [float(row[name]) for row in rows] for name in rows[0]}
    if kind == "arrow":
        return pa.ipc.open_file(Path(path).read_bytes()).read_all().to_pydict()
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("kind", ["arrow", "csv", "jsonl", "npz"])
def test_every_format_reads_back_to_the_same_values(cli, kind):
    expected = cli.table(SAMPLE)
    cli.ok(f"{SAMPLE} -o kept.{kind}")
    found = read_back(kind, f"kept.{kind}")
    assert list(found) == expected.column_names
    for name, values in found.items():
        assert np.array_equal(np.array(values, expected[name].to_numpy().dtype), expected[name])


def test_npy_holds_the_columns_side_by_side(cli):
    assert np.array_equal(cli.array(SAMPLE), np.column_stack(cli.table(SAMPLE).columns))
    assert "Use .npz" in cli.error(f"nms {SAMPLES}/detections.parquet -o text.npy", 2)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv", "jsonl", "npy", "npz"])
def test_no_detections_is_a_success_with_every_column(cli, kind):
    cli.ok(f"{SAMPLE} --score-threshold 1 -o kept.{kind}")
    if kind == "npy":
        assert np.load("kept.npy").shape == (0, 8)
    else:
        again = cli.table("nms kept.npz:x1 kept.npz:score" if kind == "npz" else f"nms kept.{kind}")
        assert (again.num_rows, again.column_names) == (0, ["image", "label", "score", "x1", "y1", "x2", "y2", "index"])


def test_padded_rows(cli):
    inputs = {"boxes": [[A, A2, Z], [A, A, A]], "scores": [[0.5, 0.75, 0.25], [0, 0, 0]]}
    line = "nms boxes.npy scores.npy --emit padded --score-threshold 0"
    found = cli.array(line, "npz", **inputs)
    assert found["rows"].tolist() == [[[0, 0.75, *A2], [0, 0.25, *Z], [-1] * 6], [[-1] * 6] * 3]
    assert (found["indices"].tolist(), found["count"].tolist()) == ([[1, 2, -1], [-1] * 3], [2, 0])
    assert cli.array(f"{line} --max-per-image 5").shape == (2, 5, 6)
    assert "-o FILE.npz" in cli.error(f"{line} -o out.csv", 2)


def test_text_stays_text_and_other_types_survive(cli):
    texts = ['=1+1, "x"\nnext\x1b[2J', "007", "7", "[red]é"]
    table = boxes_table(
        [A] * 4,
        [np.inf, 0.5, 0.25, 0.125],
        image=texts,
        label=[0] * 4,
        points=[[1.5, None], None, [], [2.0]],
        about=[{"a": 1, "b": "x"}, None, {"a": None, "b": "\\"}, {"a": 2, "b": ""}],
        day=[datetime.date(2024, 1, 2)] * 4,
        price=[Decimal("1.10")] * 4,
        blob=[b"\xff"] * 4,
    )
    assert cli.table("nms rows.parquet", rows=table).drop_columns("index") == table
    rows = list(map(json.loads, cli.ok("nms rows.parquet --to jsonl").stdout.splitlines()))
    for name in ("image", "score", "points", "about"):
        assert [row[name] for row in rows] == table[name].to_pylist()
    assert (rows[0]["day"], rows[0]["price"], rows[0]["blob"]) == ("2024-01-02", 1.1, "/w==")
    text = cli.ok("nms rows.parquet").stdout
    assert [(row["image"], row["points"]) for row in csv.DictReader(io.StringIO(text))][:2] == [
        (texts[0], "[1.5,null]"),
        ("007", ""),
    ]
    assert cli.columns("nms -", stdin=text)["image"] == texts


def test_the_report_and_the_summary(cli):
    result = cli.ok(f"{SAMPLE} -o kept.csv --report report.json --timings")
    report = json.loads(Path("report.json").read_text())
    assert list(report) == ["engine", "engine_reason", "settings", "versions", "seconds", "peak_memory_bytes", "counts"]
    assert (report["engine"], report["settings"]["score_threshold"], report["counts"]["images"]) == ("cpu", 0.01, 3)
    assert report["seconds"].keys() >= {"total", "read", "select", "decode", "suppress", "write"}
    assert report["counts"]["kept"] == len(Path("kept.csv").read_text().splitlines()) - 1
    assert f"Kept {report['counts']['kept']} of {report['counts']['candidates']} candidates" in result.stderr
    assert "suppress (ms)" in result.stderr
    assert not result.stdout
    assert not cli.ok(f"{SAMPLE} --quiet").stderr


def test_progress_appears_for_long_work_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for seconds, shown in ((1000, False), (-1, True)):
        monkeypatch.setattr(terminal, "_PROGRESS_AFTER_SECONDS", seconds)
        with terminal.progress(True) as advance:
            advance(0.5)
        assert ("50%" in capsys.readouterr().err) == shown


def test_the_gpu_report_times_transfers_apart(cli, cupy):
    expected = cli.table(SAMPLE)
    assert cli.table(f"{SAMPLE} --engine gpu --report report.json") == expected
    report = json.loads(Path("report.json").read_text())
    assert report["engine"] == "gpu"
    assert all(report["seconds"][stage] > 0 for stage in ("upload", "kernels", "download"))


def test_outputs_that_cannot_be_written(cli):
    cli.ok("nms rows.parquet", rows=boxes_table([A], [1]))
    Path("link.parquet").symlink_to("rows.parquet")
    assert "one of the inputs" in cli.error("nms rows.parquet -o link.parquet", 2)
    assert "one of the inputs" in cli.error("nms rows.parquet -o a.csv --report rows.parquet", 2)
    assert "both the output and the report" in cli.error("nms rows.parquet -o a.csv --report a.csv", 2)
    assert "cannot write no/a.csv: No such file" in cli.error("nms rows.parquet -o no/a.csv")
    assert "cannot write no/r.json" in cli.error("nms rows.parquet -o a.csv --report no/r.json")
    assert "Give --to" in cli.error("nms rows.parquet -o a.xlsx", 2)


def test_replacing_a_file_keeps_its_permissions_and_links(cli):
    Path("kept.csv").touch(0o600)
    Path("link.csv").symlink_to("kept.csv")
    assert corners(cli.table("nms rows.parquet", rows=boxes_table([A], [1]))).tolist() == [list(A)]
    cli.ok("nms rows.parquet -o link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("kept.csv").stat().st_mode & 0o777 == 0o600
    assert Path("kept.csv").read_text() == "x1,y1,x2,y2,score,index\n0,0,10,10,1,0\n"
