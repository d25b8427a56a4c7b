"""The rules of a tree's pieces, which whoever receives one checks."""

from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import file_pb2 as pb

MAX_DEPTH = 256
# In one request.
MAX_PIECES = 1000


class TreeOrder:
    """A piece that passes lies directly in a folder that the tree has opened and not yet left."""

    def __init__(self) -> None:
        self._folders: list[str] = []
        self._unfinished: str | None = None
        self._has_begun = False

    def check(self, piece: pb.TreePiece) -> int:
        """Returns how many folders of the tree lie above the piece."""
        if fault := self._fault(piece):
            raise InvalidArgumentError(f"the tree's entry {quoted(piece.path)} {fault}", "BAD_TREE")
        depth = len(self._folders)
        if depth > MAX_DEPTH:
            raise InvalidArgumentError(
                f"{quoted(piece.path)} lies more than {MAX_DEPTH} folders deep", "OUT_OF_LIMITS"
            )
        self._has_begun, self._unfinished = True, piece.path if piece.continues else None
        if piece.type == pb.FILE_TYPE_FOLDER:
            self._folders.append(piece.path)
        return depth

    def check_end(self) -> None:
        if self._unfinished is not None or not self._has_begun:
            raise InvalidArgumentError("the tree ended early", "BAD_TREE")

    def _fault(self, piece: pb.TreePiece) -> str:
        is_file = piece.type == pb.FILE_TYPE_FILE
        if not pb.FILE_TYPE_FILE <= piece.type <= pb.FILE_TYPE_OTHER:
            return "has no type"
        if not is_file and (piece.data or piece.continues):
            return "has data, and is not a file"
        if piece.type == pb.FILE_TYPE_SYMLINK and not piece.link_target:
            return "is a link to nothing"
        if not 0 <= piece.mode <= 0o7777:
            return "has a mode that is not permission bits"
        if self._unfinished is not None:
            return "" if is_file and piece.path == self._unfinished else "interrupts a file"
        if not self._has_begun:
            is_top = not piece.path and (is_file or piece.type == pb.FILE_TYPE_FOLDER)
            return "" if is_top else "comes first, and is not a file or folder with an empty path"
        parent, _, name = piece.path.rpartition("/")
        if name in ("", ".", "..") or piece.path.startswith("/"):
            return "is not a plain relative path"
        while self._folders and self._folders[-1] != parent:
            self._folders.pop()
        return "" if self._folders else "does not follow its folder"
