from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed


def eventually(condition, seconds=90):
    """Returns the condition's first true value. The limit only ends a test that has failed."""
    return Retrying(
        retry=retry_if_result(lambda value: not value),
        stop=stop_after_delay(seconds),
        wait=wait_fixed(0.05),
    )(condition)
