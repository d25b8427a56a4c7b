from skerry._transport import Transport


class AsyncVolumes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport


class Volumes:
    def __init__(self, inner: AsyncVolumes) -> None:
        self._inner = inner
