"""The agent's calls about files. Each is a job."""

import errno
import os
from pathlib import Path

from skerry_guest.agent import (
    accounts,
    acting,
    attributes,
    contents,
    entries,
    polling,
    trees,
    watching,
)
from skerry_guest.agent.jobs import Jobs, Steps
from skerry_guest.protocol import Call, Frame


def _begin(first: Frame) -> Steps:
    account = accounts.find(first.header["user"] or "root")
    if root := first.header["root"]:
        acting.confine(root)
    acting.become(account)
    if is_overriding := first.header["override"]:
        acting.override_permissions()

    def locate(text: str) -> Path:
        home = account.home if not root and Path(account.home).exists() else "/"
        return Path(home, *(accounts.from_home(home, each) for each in (first.header["cwd"], text)))

    path, options = locate(first.header["path"]), first.header["options"]
    step_bytes = first.header["step_bytes"]
    match first.header["work"]:
        case "stat":
            return entries.describe(path, **options)
        case "list":
            return entries.list_page(path, **options)
        case "mkdir":
            return entries.make_folder(path, **options)
        case "move":
            return entries.move(path, locate(options["destination"]))
        case "update":
            return entries.update(path, **options)
        case "remove":
            return entries.remove(path, **options)
        case "read":
            return (yield from _read(path, step_bytes=step_bytes, **options))
        case "write":
            return (
                yield from _write(
                    path, options["mode"], options["attributes"], keep_owner=not is_overriding
                )
            )
        case "watch":
            return (yield from watching.watch(path, **options))
        case "collect":
            return polling.begin(path, **options)
        case "poll":
            return polling.poll(**options)
        case "upload":
            return (yield from trees.upload(path))
        case "download":
            return (yield from trees.download(path, step_bytes=step_bytes, **options))
    raise ValueError("this agent does not know that call")


def _read(path: Path, offset: int, length: int | None, step_bytes: int) -> Steps:
    # Opening a device can have effects of its own.
    contents.check_regular(path, path.stat())
    with contents.reading(path) as (descriptor, status):
        left = max(contents.extent(status) - offset, 0)
        left = left if length is None else min(left, length)
        header = {"file": entries.Describer()(path, status)}
        if offset and left:
            os.lseek(descriptor, offset, os.SEEK_SET)
        while True:
            data = os.read(descriptor, min(left, step_bytes))
            left -= len(data)
            if not (data and left):
                return Frame(header, data)
            yield Frame(header, data)
            header = {}


def _write(path: Path, mode: int | None, named: dict[str, str], *, keep_owner: bool) -> Steps:
    real = Path(os.path.realpath(path))
    try:
        real.stat()
    except FileNotFoundError:
        pass
    else:
        # A rename asks only for the folder's permission.
        if not os.access(real, os.W_OK, effective_ids=True):
            is_read_only = os.statvfs(real).f_flag & os.ST_RDONLY
            raise OSError(errno.EROFS if is_read_only else errno.EACCES, "", str(path))
    with contents.replacing(real, mode, keep_owner=keep_owner) as draft:
        attributes.write(draft, named)
        while True:
            step = yield Frame({})
            contents.write_all(draft, step.payload)
            if step.header["finish"]:
                break
    return entries.describe(path, follow_links=True)


_JOBS = Jobs(_begin)
CALLS: dict[str, Call] = {"job": _JOBS.serve, "keep_job": _JOBS.keep, "abandon_job": _JOBS.abandon}
