"""The PostgreSQL cluster that a stack runs for itself when it is not given one."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

from skerry.errors import FailedPreconditionError
from skerry_common import files, tools
from skerry_common.layout import Layout
from skerry_stack.confine import Confinement

# PostgreSQL's "fast" shutdown. SIGTERM would wait for every client to leave.
STOP_SIGNAL = signal.SIGINT
_DEBIAN_RELEASES = Path("/usr/lib/postgresql")


def url(layout: Layout) -> str:
    return f"postgresql://skerry@/skerry?host={layout.runtime / 'postgres'}&port=5432"


def programs(layout: Layout) -> Path:
    """The folder of the release that made this cluster, or of the newest if there is none yet."""
    stamp = _data(layout) / "PG_VERSION"
    release = stamp.read_text().strip() if stamp.exists() else None
    found = sorted(
        _DEBIAN_RELEASES.glob(f"{release or '[1-9][0-9]'}/bin/initdb"),
        key=lambda path: int(path.parent.parent.name),
    )
    if found:
        return found[-1].parent
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    package = f"postgresql-{release}" if release else "postgresql"
    raise FailedPreconditionError(
        f"PostgreSQL is not installed; run `sudo apt-get install {package}`, or set database_url",
        "MISSING_PREREQUISITE",
    )


def initialise(layout: Layout, confinement: Confinement) -> None:
    if _data(layout).exists():
        return
    folder, partial = programs(layout), _data(layout).with_suffix(".partial")
    files.remove_tree(partial)
    passwd = layout.runtime / "postgres-passwd"
    entry = f"postgres:x:{confinement.uid}:{confinement.uid}::/:/bin/false\n"
    files.write_atomically(passwd, entry.encode(), mode=0o644)
    named = replace(confinement, passwd=str(passwd))
    tools.run(*named.wrap(folder / "initdb", "--locale=C", "--encoding=UTF8", partial))
    tools.run(
        *named.wrap(folder / "postgres", "--single", "-D", partial, "-c", "exit_on_error=on"),
        stdin="CREATE ROLE skerry LOGIN\nCREATE DATABASE skerry OWNER skerry\n",
    )
    # The socket folder's permissions decide who gets this far. Nobody can be the superuser.
    files.write_atomically(
        partial / "pg_hba.conf", b"local skerry skerry trust\n", owner=confinement.uid, durable=True
    )
    partial.rename(_data(layout))


def command(layout: Layout) -> list[str | Path]:
    return [
        *(programs(layout) / "postgres", "-D", _data(layout), "-p", "5432"),
        *("-k", layout.runtime / "postgres", "-c", "listen_addresses="),
        # Files in the cluster's own folder, where a crash leaves nothing behind in /dev/shm.
        *("-c", "dynamic_shared_memory_type=mmap"),
    ]


def _data(layout: Layout) -> Path:
    return layout.state("postgres") / "data"
