"""A plain HTTP client for the API, and a reader of Server-Sent Events."""

import http.client
import json


class Web:
    def __init__(self, stack):
        self.address = stack.http_address
        self.key = {"Authorization": f"Bearer {stack.credentials[1]}"}

    def open(self, verb, path, body=None, **headers):
        """Closing the response closes its connection."""
        connection = http.client.HTTPConnection(self.address, timeout=90)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(verb, path, body, self.key | {"Connection": "close"} | headers)
        return connection.getresponse()

    def ok(self, *arguments, **headers):
        with self.open(*arguments, **headers) as response:
            answer = json.load(response)
        assert response.status == 200, answer
        return answer

    def refusal(self, *arguments, **headers):
        """Returns the status, the reason and the message."""
        with self.open(*arguments, **headers) as response:
            error = json.load(response)["error"]
        return response.status, error["reason"], error["message"]


def events(lines):
    """Yields each event's fields, with its data parsed. A comment's field has no name."""
    event = {}
    for line in lines:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name or value:
            event[name] = json.loads(value) if name == "data" else value
        else:
            yield event
            event = {}
