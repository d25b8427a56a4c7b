class Refusal(Exception):
    """Why something does not go through, for the audit log and, over HTTP, for the guest.

    Its text is the gateway's own. It never quotes an upstream, which may be echoing a secret.
    """

    def __init__(
        self, status: int, detail: str, advice: str = "", rule: str = "", retry_seconds: int = 0
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.advice = advice
        self.rule = rule
        self.retry_seconds = retry_seconds


class UpstreamError(Refusal):
    """It was allowed, and the upstream could not be reached or did not answer properly."""

    def __init__(self, detail: str, advice: str = "") -> None:
        super().__init__(502, detail, advice)
