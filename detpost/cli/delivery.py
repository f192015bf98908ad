"""Delivering a command's rows and its report."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, cast

from detpost.cli import terminal
from detpost.errors import UsageError
from detpost.io import formats, output, writers


class Delivery:
    def __init__(self, options: dict[str, Any]) -> None:
        """Takes the output options out of `options`. `kind` is the format, or None for the terminal's table."""
        self._path, self.kind, self._report_path = (
            options.pop("output") or "-",
            options.pop("to"),
            options.pop("report"),
        )
        self._timings, self.quiet = options.pop("timings"), options.pop("quiet")
        if self._path != "-":
            if self.kind is None and not self._path.lower().endswith(".tsv"):  # which is only read
                self.kind = formats.format_of(self._path)
            if self.kind is None:
                raise UsageError(f"{self._path} does not end in a known format. Give --to {'|'.join(formats.FORMATS)}")
        elif self._report_path == "-":
            raise UsageError(
                "the output and the report cannot both go to standard output. Give -o FILE or --report FILE"
            )
        elif not sys.stdout.isatty():
            self.kind = self.kind or "csv"
        elif self.kind in formats.BINARY:
            raise UsageError(f"{self.kind} is binary, and standard output is a terminal. Give -o FILE, or a pipe")
        self.shares_terminal = self._path == "-" and self.kind is not None and sys.stdout.isatty()
        self._stream: BinaryIO | None = None
        self._report_stream: BinaryIO | None = None
        self._after: list[Any] = []

    @contextlib.contextmanager
    def opened(self, inputs: Iterable[str]) -> Iterator[None]:
        """Opens the files before any work is done, and puts them in place once all of it has succeeded."""
        output.refuse_overlap([self._path, self._report_path], inputs)
        with contextlib.ExitStack() as files:
            if self._report_path:
                self._report_stream = files.enter_context(output.destination(self._report_path))
            if self.shares_terminal:
                self._stream = cast(BinaryIO, terminal.SafeStdout())
            elif self.kind:
                self._stream = files.enter_context(output.destination(self._path))
            yield
        for step in self._after:
            step()

    def write(self, pieces: Iterable[writers.Piece]) -> None:
        if self._stream is None:
            self._after.append(terminal.first_rows(pieces))
        else:
            writers.write(self.kind, pieces, self._stream)
            self._stream.flush()

    def report(self, report: dict[str, Any]) -> None:
        if self._report_stream is not None:
            import json

            self._report_stream.write(json.dumps(report, indent=2).encode() + b"\n")
            self._report_stream.flush()
        if self._timings:
            self._after.append(lambda: terminal.print_timings(report))
        if not self.quiet:
            self._after.append(lambda: print(terminal.summary(report), file=sys.stderr))
