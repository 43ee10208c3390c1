"""Offline HTML pages: one file each, with no script and no request. Every value is escaped."""

import functools
from typing import TYPE_CHECKING, Any

from amp_guard.evidence.page.axes import number

if TYPE_CHECKING:
    import jinja2


def render_template(name: str, /, **values: Any) -> str:
    """Render a file of `templates/`, which can use the filters `number` and `count`."""
    return _environment().get_template(name).render(**values)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # only once a page is asked for

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, count="{:,}".format)
    return environment
