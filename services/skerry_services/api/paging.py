"""Pages. A token names the last item seen, so creates and deletes never shift a listing."""

import base64
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from google.protobuf.message import Message

from skerry.errors import InvalidArgumentError
from skerry_common import ids, validation

Item = TypeVar("Item", bound=Message)

# Half of what a gRPC client accepts by default.
_MAX_PAGE_BYTES = 2 << 20


class Page:
    """`query` is whatever else decides the listing, and must not change between its pages."""

    def __init__(
        self, size: int, token: str, query: object, key_form: str = "[a-z0-9-]{1,63}"
    ) -> None:
        self._size = validation.page_size(size)
        self._seal = ids.derived("page", query)
        self.after = self._open(token, key_form) if token else ""

    @property
    def fetch(self) -> int:
        """One more than fits, to learn whether another page follows."""
        return self._size + 1

    def cut(self, fetched: Sequence[Item], key: Callable[[Item], str]) -> tuple[list[Item], str]:
        """Returns the page's items and the next page's token."""
        items: list[Item] = []
        size_bytes = 0
        for item in fetched:
            size_bytes += item.ByteSize()
            if len(items) == self._size or (items and size_bytes > _MAX_PAGE_BYTES):
                token = f"{self._seal}/{key(items[-1])}"
                return items, base64.urlsafe_b64encode(token.encode()).decode()
            items.append(item)
        return items, ""

    def _open(self, token: str, key_form: str) -> str:
        try:
            seal, _, after = base64.urlsafe_b64decode(token).decode().partition("/")
        except ValueError:
            seal = after = ""
        if seal != self._seal or not re.fullmatch(key_form, after):
            raise InvalidArgumentError(
                "page_token is not from this listing; keep the filter the same, or start again",
                "BAD_PAGE_TOKEN",
            )
        return after
