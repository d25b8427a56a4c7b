"""Run in each Python kernel. It adds E2B's forms of a result: a table's data, a chart's, JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from IPython import get_ipython
from IPython.core import formatters


def as_data(table: Any) -> dict[str, list[Any]]:
    split = json.loads(table.to_json(orient="split", date_format="iso", default_handler=str))
    columns = enumerate(map(str, table.columns))
    return {name: [row[index] for row in split["data"]] for index, name in columns}


def as_chart(figure: Any) -> Any:
    from e2b_charts import chart_figure_to_dict

    # It reads the common kinds of chart. Any other is still shown as an image.
    with suppress(Exception):
        chart = json.dumps(chart_figure_to_dict(figure), default=str, allow_nan=False)
        return json.loads(chart) or None
    return None


def as_json(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, allow_nan=False))
    return None


def add_format(kind: str, package: str, name: str, convert: Callable[[Any], Any]) -> None:
    """The class is known by its name, as matplotlib drops what is registered for its own."""

    def show(value: Any) -> Any:
        bases = ((each.__module__.partition(".")[0], each.__name__) for each in type(value).__mro__)
        return convert(value) if (package, name) in bases else None

    formatter = display.formatters[kind] = formatters.BaseFormatter(parent=display)
    formatter.format_type, formatter._return_type = kind, dict
    formatter.for_type(object, show)
    display.active_types = [*display.active_types, kind]


display = get_ipython().display_formatter
add_format("e2b/data", "pandas", "DataFrame", as_data)
add_format("e2b/chart", "matplotlib", "Figure", as_chart)
for container in (dict, list):
    display.formatters["application/json"].for_type(container, as_json)
