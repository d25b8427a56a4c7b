from skerry._transport import Transport


class AsyncTemplates:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport


class Templates:
    def __init__(self, inner: AsyncTemplates) -> None:
        self._inner = inner
