"""The one Jinja environment."""

from functools import cache

import jinja2

from kernelmill.codegen import c_printer, template_indices, text
from kernelmill.kernels.common.tile_grid import create_tile_grid
from kernelmill.resources import TEMPLATE_DIRECTORY


def render(template: str, /, **values: object) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        auto_reload=False,
        optimized=False,  # optimizing takes longer than it saves in a few renderings
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=text.escape_comment, string=text.format_string_literal)
    functions = c_printer.FUNCTIONS + template_indices.FUNCTIONS
    environment.globals.update({function.__name__: function for function in functions})
    environment.globals.update(zip=zip, enumerate=enumerate, create_tile_grid=create_tile_grid)
    return environment
