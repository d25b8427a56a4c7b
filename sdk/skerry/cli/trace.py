"""trace: a create's spans as a waterfall."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta

import typer

from skerry import Client, Span, Trace
from skerry.cli import options
from skerry.cli.output import print_json
from skerry.errors import printable

app = typer.Typer()


@app.command()
def trace(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Draw where the time of a sandbox's create went."""
    found = Client().trace(sandbox)
    if as_json:
        print_json(asdict(found))
    else:
        print("\n".join(waterfall(found, shutil.get_terminal_size((100, 24)).columns)))


def waterfall(trace: Trace, columns: int) -> Iterator[str]:
    ids = {span.span_id for span in trace.spans}
    children: dict[str, list[Span]] = {}
    for span in sorted(trace.spans, key=lambda span: span.start_time):
        parent = span.parent_span_id if span.parent_span_id in ids else ""
        children.setdefault(parent, []).append(span)

    def walk(parent: str, depth: int) -> Iterator[tuple[str, Span]]:
        for span in children.pop(parent, ()):
            name = printable(span.name.rpartition("/")[2]) + (" (failed)" if span.failed else "")
            yield "  " * depth + name, span
            yield from walk(span.span_id, depth + 1)

    rows = list(walk("", 0))
    first = min(span.start_time for _, span in rows)
    total = max(max(span.end_time for _, span in rows) - first, timedelta.resolution)
    name_width = max(len(name) for name, _ in rows)
    width = max(columns - name_width - 27, 10)
    yield f"trace {trace.trace_id}"
    for name, span in rows:
        start, end = span.start_time - first, span.end_time - first
        left = min(start * width // total, width - 1)
        bar = " " * left + ("█" * (end * width // total - left) or "▏")
        service, milliseconds = printable(span.service), (end - start).total_seconds() * 1000
        yield f"{name:<{name_width}}  {service:<10} {milliseconds:8.1f} ms  {bar}"
