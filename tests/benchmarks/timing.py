"""Timing rivals in turns, and printing the results."""

import statistics
from time import perf_counter


def race(rivals, seconds=1.0, least=3):
    """Median seconds of each callable. They take turns, so that a drift of the machine hits all alike."""
    times = {name: [] for name in rivals}
    repeats = {}
    for name, run in rivals.items():
        run()
        started = perf_counter()
        run()
        repeats[name] = max(1, int(0.002 / (perf_counter() - started)))
    deadline = perf_counter() + seconds
    while perf_counter() < deadline or min(map(len, times.values())) < least:
        for name, run in rivals.items():
            started = perf_counter()
            for _ in range(repeats[name]):
                run()
            times[name].append((perf_counter() - started) / repeats[name])
    return {name: statistics.median(values) for name, values in times.items()}


def duration(seconds):
    return (
        f"{seconds:.3g} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.3g} µs"
    )


class Results:
    """Prints Markdown tables as they grow, and remembers the targets that were missed."""

    def __init__(self):
        self.misses = []

    def table(self, title, *columns):
        print(f"\n### {title}\n\n| {' | '.join(columns)} | Target | Met |\n|{'---|' * (len(columns) + 2)}", flush=True)

    def row(self, *cells, target="", met=None):
        print(
            f"| {' | '.join(map(str, cells))} | {target} | { {None: '', True: 'yes', False: 'no'}[met] } |", flush=True
        )
        if met is False:
            self.misses.append(str(cells[0]))

    def against(self, name, times, factor):
        """A row for `times["detpost"]` beside the fastest of the others."""
        ours = times["detpost"]
        peers = sorted((spent, peer) for peer, spent in times.items() if peer != "detpost")
        listed = ", ".join(f"{peer} {duration(spent)}" for spent, peer in peers)
        gain = peers[0][0] / ours
        self.row(
            name,
            duration(ours),
            listed,
            f"{gain:.2f}x",
            target=f"{factor}x" if factor else "",
            met=gain >= factor if factor else None,
        )

    def finish(self):
        print(f"\nMissed: {', '.join(self.misses)}" if self.misses else "\nEvery target was met.")
        raise SystemExit(bool(self.misses))
