"""A profile as a table, as JSON, as a trace for Chrome and Perfetto, and as a page."""

from tensorkiln.formats.report.page import to_html
from tensorkiln.formats.report.records import to_json, to_trace
from tensorkiln.formats.report.text import to_text

__all__ = ["to_html", "to_json", "to_text", "to_trace"]
