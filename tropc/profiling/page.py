"""The report as one HTML page, which runs no script and fetches nothing."""

from tropc.formatting import printable
from tropc.profiling import charts, tables
from tropc.profiling.fields import Report

OPENING = '<!DOCTYPE html>\n<html lang="en" data-generator="tropc profile">'


def _as_text(value: object) -> object:
    """Before it is escaped: a control character could hide or reorder what stands beside it."""
    return value if hasattr(value, "__html__") else printable(str(value))


def render(report: Report) -> str:
    import jinja2  # a machine that only profiles on its GPU need not have it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tropc.profiling", "templates"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["conditions"] = tables.conditions
    template = environment.get_template("page.html.jinja")
    return OPENING + template.render(report, report=report, charts=charts, tables=tables)
