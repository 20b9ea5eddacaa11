"""The conversion rule of each ONNX operator. Importing a module registers its rules."""

from kernelmill.frontends.onnx.rules import constants, movement, norms, pointwise, products, spatial

__all__ = ["constants", "movement", "norms", "pointwise", "products", "spatial"]
