"""A template's first build, beside a rebuild with nothing changed.

sudo .venv/bin/python -m benchmarks.build
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from skerry import Client
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import NO_POOLS, own_stack

FILES = 500
REBUILDS = 5
DOCKERFILE = """
FROM base
WORKDIR /app
COPY . .
RUN python3 -m compileall -q .
CMD ["python3", "-m", "http.server", "8000"]
HEALTHCHECK CMD curl -sf localhost:8000
"""


def measure(client: Client, folder: Path) -> None:
    def build() -> float:
        started = time.perf_counter()
        client.templates.build("benchmark", dockerfile=DOCKERFILE, context=folder)
        return time.perf_counter() - started

    def create(template: str) -> float:
        started = time.perf_counter()
        with client.create(template=template):
            return time.perf_counter() - started

    # An organisation's first snapshot also stores `base`, which would flatter the ratio.
    with client.create() as sandbox:
        sandbox.checkpoint()
        print(f"{hardware()}, {sandbox.info.vmm}; a context of {FILES} files of 20 KB")
    first = build()
    again = statistics.median(build() for _ in range(REBUILDS))
    (folder / "module_0.py").write_text("changed = True")
    print(f"first build                    {first:6.2f} s")
    print(f"rebuild with nothing changed   {again:6.2f} s, {again / first:.3f} of it (target: 0.1)")
    print(f"rebuild with one file changed  {build():6.2f} s")
    for template in ("base", "benchmark"):
        seconds = statistics.median(create(template) for _ in range(REBUILDS))
        print(f"create from {template:18} {seconds:6.2f} s")


def main() -> None:
    with own_stack(**NO_POOLS) as stack, tempfile.TemporaryDirectory() as folder:
        stack.become_default()
        for number in range(FILES):
            Path(folder, f"module_{number}.py").write_text(f"data = '{os.urandom(10_000).hex()}'")
        measure(Client(), Path(folder))


if __name__ == "__main__":
    main()
