"""The timeout of a stream that only looks on."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from skerry.errors import DeadlineExceededError

T = TypeVar("T")


async def until(seconds: float | None, events: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    deadline = seconds and asyncio.get_running_loop().time() + seconds
    async with aclosing(events):
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    event = await anext(events)
            except StopAsyncIteration:
                return
            except TimeoutError:
                raise DeadlineExceededError(f"the call's {seconds:g} s have passed") from None
            yield event
