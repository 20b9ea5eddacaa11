"""The direction of imports between the generator's packages."""

import ast
from pathlib import Path

import pytest

import kernelmill

PACKAGE = Path(kernelmill.__file__).parent

# Each layer may import the layers before it in LAYER_ORDER.
IR_LAYERS = (
    "errors limits progress resources ir.__init__ ir.index_expr ir.expr ir.tensor"
    " input_patterns ir.layouts ir.graph ir.problem reference"
)
TARGET_LAYERS = "targets ir.view tuning ir.program options"
PIPELINE_LAYERS = (
    "ops frontends kernels transforms output codegen toolchain project execution api cli"
)
LAYER_ORDER = f"{IR_LAYERS} {TARGET_LAYERS} {PIPELINE_LAYERS} __init__ __main__".split()

# Earlier layers that a layer must not import.
FORBIDDEN_IMPORTS = {
    "ops": TARGET_LAYERS,
    "frontends": TARGET_LAYERS,
    "kernels": "frontends",
    "transforms": "frontends",
    "codegen": "ops frontends",
    "toolchain": (
        "ir.graph ir.problem ir.view tuning ir.program ops frontends kernels transforms codegen"
    ),
}

LAYER_BY_DEPENDENCY = {
    "jinja2": "codegen",
    "onnx": "frontends",
    "rich": "cli",
    "subprocess": "toolchain",
    "torch": "api",
    "typer": "cli",
}


def list_imports(path):
    """Yields every name that the file imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_layer(module_parts):
    """The top-level package or module. Each module of `ir` is a layer of its own."""
    return ".".join(module_parts[: 2 if module_parts[0] == "ir" else 1])


LAYERS = {
    path: get_layer(path.relative_to(PACKAGE).with_suffix("").parts)
    for path in PACKAGE.rglob("*.py")
}


@pytest.mark.parametrize("layer", sorted(set(LAYERS.values())))
def test_imports_follow_layer_order(layer):
    allowed = set(LAYER_ORDER[: LAYER_ORDER.index(layer) + 1]) - set(
        FORBIDDEN_IMPORTS.get(layer, "").split()
    )
    for path in (path for path in LAYERS if LAYERS[path] == layer):
        for name in list_imports(path):
            library, *submodules = name.split(".")
            assert LAYER_BY_DEPENDENCY.get(library, layer) == layer, f"{path} imports {name}"
            if library == "kernelmill" and submodules:
                assert get_layer(submodules) in allowed, f"{path} imports {name}"
