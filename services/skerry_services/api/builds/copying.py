"""COPY and ADD. The chosen files go to the guest as a new tar stream, and are unpacked there."""

import hashlib
import posixpath
import re
import tarfile
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from urllib.parse import unquote

from skerry._archives import MAX_CONTEXT_FILES
from skerry.errors import InvalidArgumentError, quoted
from skerry_common.validation import check_size
from skerry_services.api.builds import context
from skerry_services.api.builds.context import Entry, Listing
from skerry_services.api.builds.uploading import Reader, in_chunks
from skerry_services.api.builds.workshop import StepFailedError, Workshop

# Makes the folders that are missing, and prints the owner's ids and the destination's kind.
_PREPARE = """
path=$1 owner=$2 is_folder=$3
look_up() {
    case $2 in *[!0-9]*) ;; *) echo "$2"; return ;; esac
    name=$2 awk -F: -v n="$3" '$1 == ENVIRON["name"] { print $n; found = 1; exit }
        END { exit !found }' "$1" || { echo "$2 is not in $1" >&2; exit 1; }
}
uid=$(look_up /etc/passwd "${owner%%:*}" 3)
case $owner in
*:?*) gid=$(look_up /etc/group "${owner#*:}" 3) ;;
*) gid=$(look_up /etc/passwd "${owner%%:*}" 4) ;;
esac
make() { [ -d "$1" ] || { make "$(dirname "$1")"; mkdir -m 755 "$1"; chown "$uid:$gid" "$1"; }; }
if [ "$is_folder" ] || [ -d "$path" ]; then make "$path"; kind=folder
else make "$(dirname "$path")"; kind=file; fi
echo "$uid $gid $kind"
"""
_EXTRACT = 'tar -x --numeric-owner -C "$1"'
# Prints a word if what it was given is a tar archive, and has been unpacked.
_UNPACK = """
trap 'rm -f /.skerry-archive' EXIT
cat >/.skerry-archive
for packing in -z -J -j ''; do
    if [ "$(tar -t $packing -f /.skerry-archive 2>/dev/null | head -n 1)" ]; then
        mkdir -p "$1"
        tar -x $packing -f /.skerry-archive --numeric-owner -C "$1"
        echo unpacked
        break
    fi
done
"""
# Busybox's wget checks no certificate.
_DOWNLOAD = """
/.skerry/bin/load python3 -I -S -c '
import shutil, sys, urllib.request
try:
    with urllib.request.urlopen(sys.argv[1], timeout=60) as body, open(sys.argv[2], "wb") as file:
        shutil.copyfileobj(body, file)
        if body.length:
            sys.exit("the download was cut short")
except Exception as error:
    said = error.read(300).decode(errors="replace").strip() if hasattr(error, "read") else ""
    sys.exit(f"{said}\\nthe download failed: {error}".strip())
' "$1" "$2"
chown "$3" "$2"
chmod "$4" "$2"
if [ "$5" ] && [ "sha256:$(sha256sum <"$2" | cut -c-64)" != "$5" ]; then
    echo "the download does not match its --checksum" >&2
    exit 1
fi
"""


@dataclass(frozen=True)
class Source:
    """One of a folder's contents, a file or link, a here-document and a URL."""

    name: str
    entries: list[tuple[str, Entry]] = field(default_factory=list)
    is_folder: bool = False
    text: bytes | None = None
    url: str = ""


@dataclass(frozen=True)
class Copy:
    sources: list[Source]
    destination: str
    is_into_folder: bool
    owner: str
    mode: int | None
    unpacks: bool
    checksum: str

    def digest(self) -> str:
        """Times are left out, so that a fresh checkout finds its steps in the cache."""
        digest = hashlib.sha256(ascii(vars(self) | {"sources": None}).encode())
        for source in self.sources:
            digest.update(ascii(vars(source) | {"entries": None}).encode())
            for path, entry in source.entries:
                digest.update(ascii((path, entry.kind, entry.mode, entry.content)).encode())
        return digest.hexdigest()


def is_url(source: str) -> bool:
    return re.match(r"https?://|git@|git://", source) is not None


def from_url(url: str) -> Source:
    path = re.split("[?#]", url)[0]
    if url.startswith("git") or path.endswith(".git"):
        raise InvalidArgumentError("ADD cannot clone a repository; use `RUN git clone`")
    return Source(unquote("".join(path.split("/", 3)[3:])).rpartition("/")[2], url=url)


def from_text(name: str, text: str) -> Source:
    data = text.encode()
    return Source(name, [("", Entry("file", 0o644, int(time.time()), len(data)))], text=data)


def from_context(listing: Listing, pattern: str) -> list[Source]:
    """A wildcard may match nothing."""
    found, count, paths = [], 0, sorted(listing)
    for name, path in context.select(listing, pattern):
        is_folder = listing[path].kind == "folder"
        entries = context.under(listing, paths, path) if is_folder else [("", listing[path])]
        found.append(Source(name, entries, is_folder))
        # Through links, one folder can be matched any number of times.
        check_count(count := count + len(entries))
    if not found and not context.has_wildcard(pattern):
        raise InvalidArgumentError(
            f"{quoted(pattern)} is not in the context; check its path, and .dockerignore"
        )
    return found


def check_count(count: int) -> None:
    check_size("the step", count, MAX_CONTEXT_FILES, "files and folders")


async def make_folder(workshop: Workshop, path: str, owner: str) -> None:
    await workshop.script(_PREPARE, path, owner or "0", "yes")


async def carry_out(workshop: Workshop, copy: Copy, reader: Reader | None) -> None:
    rest = []
    for source in copy.sources:
        if not (copy.unpacks and await _unpacked(workshop, copy, source, reader)):
            rest.append(source)
    if not rest:
        return
    is_folder = copy.is_into_folder or len(copy.sources) > 1 or rest[0].is_folder
    answer = await workshop.script(_PREPARE, copy.destination, copy.owner or "0", "y" * is_folder)
    if not (match := re.fullmatch(rb"([0-9]{1,10}) ([0-9]{1,10}) (file|folder)\n", answer)):
        raise StepFailedError(f"{quoted(copy.owner)} has no valid ids in the sandbox")
    ids, is_folder = (int(match[1]), int(match[2])), match[3] == b"folder"
    folder, name = (copy.destination, "") if is_folder else posixpath.split(copy.destination)
    if local := [source for source in rest if not source.url]:
        stream = in_chunks(_as_tar(local, name, ids, copy.mode, reader))
        await workshop.script(_EXTRACT, folder, stdin=stream)
    for source in rest:
        if source.url:
            if (name or source.name) in ("", ".", ".."):
                raise InvalidArgumentError("the URL names no file; name one in the destination")
            path = posixpath.join(folder, name or source.name)
            mode = f"{0o600 if copy.mode is None else copy.mode:o}"
            await workshop.script(
                _DOWNLOAD, source.url, path, f"{ids[0]}:{ids[1]}", mode, copy.checksum
            )


async def _unpacked(workshop: Workshop, copy: Copy, source: Source, reader: Reader | None) -> bool:
    if source.is_folder or source.url or not (entry := source.entries[0][1]).may_be_archive:
        return False
    assert reader is not None
    stream = reader.read(entry.offset, entry.size)
    return bool(await workshop.script(_UNPACK, copy.destination, stdin=stream))


async def _as_tar(
    sources: list[Source], name: str, ids: tuple[int, int], mode: int | None, reader: Reader | None
) -> AsyncGenerator[bytes, None]:
    types = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
    for source in sources:
        for path, entry in source.entries:
            member = tarfile.TarInfo(f"./{path or name or source.name}")
            member.type, member.size, member.mtime = types[entry.kind], entry.size, entry.mtime
            member.uid, member.gid = ids
            member.mode = entry.mode if mode is None else mode
            member.linkname = entry.content if entry.kind == "link" else ""
            yield member.tobuf(tarfile.GNU_FORMAT, "utf-8")
            if source.text is not None:
                yield source.text
            elif reader:
                async for piece in reader.read(entry.offset, entry.size):
                    yield piece
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
