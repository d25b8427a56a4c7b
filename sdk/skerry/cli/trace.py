"""trace: a create's spans as a waterfall."""

import shutil
from collections.abc import Iterator

import typer
from google.protobuf.json_format import MessageToDict

from skerry import Client
from skerry.cli import options
from skerry.cli.output import print_json
from skerry.errors import printable
from skerry.v1.trace_pb2 import Span, Trace

app = typer.Typer()


@app.command()
def trace(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Draw where the time of a sandbox's create went."""
    found = Client().trace(sandbox)
    if as_json:
        print_json(MessageToDict(found, preserving_proto_field_name=True))
    else:
        print("\n".join(waterfall(found, shutil.get_terminal_size((100, 24)).columns)))


def waterfall(trace: Trace, columns: int) -> Iterator[str]:
    ids = {span.span_id for span in trace.spans}
    children: dict[str, list[Span]] = {}
    for span in sorted(trace.spans, key=lambda span: span.start_time.ToNanoseconds()):
        parent = span.parent_span_id if span.parent_span_id in ids else ""
        children.setdefault(parent, []).append(span)

    def walk(parent: str, depth: int) -> Iterator[tuple[str, Span]]:
        for span in children.pop(parent, ()):
            name = printable(span.name.rpartition("/")[2]) + (" (failed)" if span.failed else "")
            yield "  " * depth + name, span
            yield from walk(span.span_id, depth + 1)

    rows = list(walk("", 0))
    first = min(span.start_time.ToNanoseconds() for _, span in rows)
    total = max(max(span.end_time.ToNanoseconds() for _, span in rows) - first, 1)
    name_width = max(len(name) for name, _ in rows)
    width = max(columns - name_width - 27, 10)
    yield f"trace {trace.trace_id}"
    for name, span in rows:
        start, end = span.start_time.ToNanoseconds() - first, span.end_time.ToNanoseconds() - first
        left = min(start * width // total, width - 1)
        bar = " " * left + ("█" * (end * width // total - left) or "▏")
        service = printable(span.service)
        yield f"{name:<{name_width}}  {service:<10} {(end - start) / 1e6:8.1f} ms  {bar}"
