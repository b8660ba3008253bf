"""A profile as a table, as JSON, as a trace for Chrome and Perfetto, and as a page."""

from tensorkiln.diagnostics.report.json_export import to_json, to_trace
from tensorkiln.diagnostics.report.page import to_html
from tensorkiln.diagnostics.report.table import to_text

__all__ = ["to_html", "to_json", "to_text", "to_trace"]
