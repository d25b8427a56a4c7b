from skerry._transport import Transport


class AsyncPorts:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id


class Ports:
    def __init__(self, inner: AsyncPorts) -> None:
        self._inner = inner
