"""Results as tables, and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from skerry.cli.output import print_table
from skerry.errors import printable
from skerry_stack.bench.results import Figure, Result, Timing

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def as_json(result: Result) -> dict[str, object]:
    return {
        **asdict(result),
        "timings": [
            {
                "name": timing.name,
                **dict(zip(("p50_ms", "p90_ms", "p99_ms"), _percentiles(timing), strict=True)),
                "samples_ms": timing.samples_ms,
            }
            for timing in result.timings
        ],
        "figures": [{**asdict(figure), "is_met": figure.is_met} for figure in result.figures],
    }


def print_result(name: str, result: Result) -> None:
    print(f"\n{name}: {result.method}")
    timings = [
        (each.name, *(f"{_rounded(ms)} ms" for ms in _percentiles(each)), len(each.samples_ms))
        for each in result.timings
    ]
    _print_table(("TIME", "P50", "P90", "P99", "SAMPLES"), timings)
    _print_table(("MEASURE", "VALUE", "TARGET", "RESULT"), list(map(_figure_row, result.figures)))
    for side, phases in result.phases.items():
        rows = [
            (
                "· " * phase.depth + phase.name,
                phase.service,
                f"{phase.start_ms:.1f} ms",
                f"{phase.duration_ms:.1f} ms",
            )
            for phase in phases
        ]
        _print_table((f"PHASE OF A {side.upper()}", "SERVICE", "STARTS", "TAKES"), rows)
    for error in result.errors:
        print(f"\nA create failed: {printable(error, 2000)}")
    print(end="", flush=True)


def _print_table(heading: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        print_table([heading, *rows])


def _percentiles(timing: Timing) -> tuple[float, float, float]:
    return timing.p50, timing.percentile(90), timing.percentile(99)


def _figure_row(figure: Figure) -> tuple[str, ...]:
    unit = figure.unit if figure.unit[:1] in ("", "%") else f" {figure.unit}"
    target = "" if figure.at_most is None else f"At most {figure.at_most:g}{unit}"
    return figure.name, f"{_rounded(figure.value)}{unit}", target, _VERDICTS[figure.is_met]


def _rounded(value: float) -> str:
    decimals = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimals}f}"
