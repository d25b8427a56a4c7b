"""Makes a blocking method from an async one. Its object keeps the async object as `_inner`."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from skerry._transport import drive

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def wrapped(
    method: Callable[Concatenate[Any, P], Awaitable[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(drive(method(self._inner, *args, **kwargs)))

    return call


def blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    return wrapped(method, lambda result: result)


def iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._inner, *args, **kwargs)
        try:
            while (item := drive(anext(items, None))) is not None:
                yield item
        finally:
            drive(items.aclose())

    return call
