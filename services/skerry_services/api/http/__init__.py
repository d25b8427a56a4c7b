"""The public API over HTTP.

It is a client of the gRPC API, with its caller's key, and has no code for any one method. The
`(http)` option gives a method's route and says which field is its body. Its kind decides the rest:
one response is JSON, a stream of them is Server-Sent Events, and streams both ways are a WebSocket.
"""

from skerry_common import public_tls, web
from skerry_common.calling import dial
from skerry_services.api.http import handler
from skerry_services.api.parts import Parts


async def start(parts: Parts) -> None:
    resources, settings = parts.service.resources, parts.service.settings
    channel = await resources.enter_async_context(dial(f"dns:///{parts.own_address}"))
    listeners = {settings.http_address: public_tls.server_context(settings)}
    await web.serve(resources, handler.application(channel), listeners)
