import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import InvalidArgumentError
from skerry.v1.sandbox_pb2 import Sandbox
from skerry_services.api.paging import Page


def pages(items, size):
    token = None
    while token != "":
        page = Page(size, token or "", "query")
        rest = [item for item in items if item.id > page.after][: page.fetch]
        found, token = page.cut(rest, lambda item: item.id)
        yield found


@given(st.integers(0, 30), st.integers(1, 8))
def test_pages_hold_every_item_once_and_the_last_is_not_empty(count, size):
    items = [Sandbox(id=f"{number:03}") for number in range(count)]
    assert list(pages(items, size)) == (
        [items[n : n + size] for n in range(0, count, size)] or [[]]
    )


def test_a_page_of_large_sandboxes_still_fits_in_a_message():
    items = [Sandbox(id=f"{number:03}", env={"A": "x" * 250_000}) for number in range(20)]
    assert [len(page) for page in pages(items, 0)] == [8, 8, 4]


@given(st.text(min_size=1))
def test_a_made_up_token_is_refused(token):
    with pytest.raises(InvalidArgumentError):
        Page(1, token, "query")


def test_a_token_is_for_one_filter():
    _, token = Page(1, "", "query").cut([Sandbox(id="a"), Sandbox(id="b")], lambda item: item.id)
    with pytest.raises(InvalidArgumentError, match="keep the filter the same"):
        Page(1, token, "another query")
