from skerry._transport import Transport


class AsyncFiles:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id


class Files:
    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner
