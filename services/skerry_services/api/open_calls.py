"""What happens around each public call once it is let in: its audit record, and its key's end.

Both are derived from the descriptors, so a new method has them with no further work.
"""

import functools
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from skerry._services import METHODS, kind_of, path_of
from skerry_common.interceptor import Context, parsed
from skerry_common.tasks import in_background
from skerry_services.api.auditing import AUDITED, Auditor
from skerry_services.api.parts import Parts
from skerry_services.api.revocation import Revocations

_BY_PATH = {path_of(method): method for method in METHODS.values()}


def attend(parts: Parts) -> None:
    """It comes before the API listens."""
    auditor, revocations = Auditor(parts.database), Revocations(parts.database)
    parts.service.inner_interceptors.append(OpenCalls(auditor, revocations))
    parts.service.resources.push_async_callback(auditor.close)
    for work in (auditor.keep_writing(), revocations.keep_watching()):
        parts.service.resources.callback(in_background(work).cancel)


class OpenCalls(grpc.aio.ServerInterceptor):
    def __init__(self, auditor: Auditor, revocations: Revocations) -> None:
        self._auditor = auditor
        self._revocations = revocations

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not (method := _BY_PATH.get(handler_call_details.method)):
            return handler
        serve = getattr(handler, kind_of(method))
        # Any other call is a change that is finished once begun, or is over in a moment.
        can_be_cut = method.server_streaming or getattr(serve, "ends_with_caller", False)

        async def begin(request: Any, call: ExitStack) -> tuple[Any, Any]:
            """Returns the request as good as unread, and what is to be told of the response."""
            if can_be_cut:
                call.enter_context(self._revocations.only_while_key_works())
            if method.name not in AUDITED:
                return request, lambda response: None
            kind, first = GetMessageClass(method.input_type), request
            if method.client_streaming:
                first, request = await _peek(aiter(request))
            if not isinstance(first, kind):
                first = parsed(kind.FromString, first or b"")
            return request, call.enter_context(await self._auditor.begin(method.name, first))

        async def unary(request: Any, context: Context) -> Any:
            with ExitStack() as call:
                request, note_answer = await begin(request, call)
                note_answer(response := await serve(request, context))
                return response

        async def streaming(request: Any, context: Context) -> AsyncIterator[Any]:
            with ExitStack() as call:
                request, note_answer = await begin(request, call)
                async with aclosing(serve(request, context)) as responses:
                    async for response in responses:
                        note_answer(response)
                        yield response

        wrapper = functools.wraps(serve)(streaming if method.server_streaming else unary)
        return handler._replace(**{kind_of(method): wrapper})


async def _peek(requests: AsyncIterator[Any]) -> tuple[Any, AsyncIterator[Any]]:
    first = await anext(requests, None)

    async def whole() -> AsyncIterator[Any]:
        if first is not None:
            yield first
            async for request in requests:
                yield request

    return first, whole()
