from skerry._transport import Transport


class AsyncEvents:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport


class Events:
    def __init__(self, inner: AsyncEvents) -> None:
        self._inner = inner
