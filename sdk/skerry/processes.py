from skerry._transport import Transport


class AsyncProcesses:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id


class Processes:
    def __init__(self, inner: AsyncProcesses) -> None:
        self._inner = inner
