"""A folder with everything that a copy can get wrong, and a way to compare two."""

import os
import random
import stat


def plant(top, small_files=30):
    (top / "src/deep/er").mkdir(parents=True)
    (top / "empty").mkdir(0o700)
    (top / "src/large").write_bytes(random.Random(1).randbytes((2 << 20) + 5))
    (top / "src/exact").write_bytes(bytes(1 << 20))
    (top / "nothing").touch()
    for number in range(small_files):
        (top / f"src/deep/{number}.py").write_text(f"print({number})\n")
    for name in (b"new\nline", b"\xff\xfe", b"-rf", b" ", b".hidden"):
        (top / os.fsdecode(name)).write_bytes(name)
    (top / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (top / "run.sh").chmod(0o751)
    (top / "relative").symlink_to("./src//deep/")
    (top / "dangling").symlink_to(os.fsdecode(b"/no/where\x80"))
    (top / "src/deep/er/file").write_text("in a folder that cannot be written")
    (top / "src/deep/er").chmod(0o555)
    os.utime(top / "src", (1e9, 1e9))
    return top


def survey(top):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (top / folder / name for name in folders + files):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                facts = os.readlink(path)  # noqa: PTH115
            else:
                content = path.is_file() and hash(path.read_bytes())
                facts = oct(status.st_mode), status.st_mtime_ns, content
            found[str(path.relative_to(top))] = facts
    return found
