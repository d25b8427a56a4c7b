"""From a Jupyter kernel's messages to the lines that E2B's SDKs read."""

import re
import time
from typing import Any

Output = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def to_output(message: Any) -> Output | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "error":
            return to_error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        case "execute_result" | "display_data" as kind if content["data"]:
            return _to_result(content["data"], kind == "execute_result")
    return None


def to_error(name: str, value: str, traceback: str = "") -> Output:
    return {"type": "error", "name": name, "value": value, "traceback": _COLOUR.sub("", traceback)}


def _to_result(data: dict[str, Any], is_main: bool) -> Output:
    result = {_FORMATS[kind]: value for kind, value in data.items() if kind in _FORMATS}
    # E2B gives a string without its quotes.
    if quoted := re.fullmatch(r"""(['"])(.*)\1""", str(result.get("text", ""))):
        result["text"] = quoted[2]
    if extra := {kind: value for kind, value in data.items() if kind not in _FORMATS}:
        result["extra"] = extra
    return result | {"type": "result", "is_main_result": is_main}
