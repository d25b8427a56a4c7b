"""Run in each Python kernel. It adds E2B's forms of a result: a table's data, a chart's, JSON."""

import json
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
        return json.loads(json.dumps(chart_figure_to_dict(figure), default=str, allow_nan=False))
    return None


def as_json(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, allow_nan=False))
    return None


def add_format(display: Any, kind: str) -> Any:
    formatter = display.formatters[kind] = formatters.BaseFormatter(parent=display)
    formatter.format_type, formatter.print_method = kind, f"_repr_{kind.replace('/', '_')}_"
    formatter._return_type = dict
    display.active_types = [*display.active_types, kind]
    return formatter


display = get_ipython().display_formatter
tables = add_format(display, "e2b/data")
# Its module is either, by the release of pandas.
for module in ("pandas", "pandas.core.frame"):
    tables.for_type_by_name(module, "DataFrame", as_data)
add_format(display, "e2b/chart").for_type_by_name("matplotlib.figure", "Figure", as_chart)
for kind in (dict, list):
    display.formatters["application/json"].for_type(kind, as_json)
