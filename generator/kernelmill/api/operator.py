"""An operator's Python function, which compiles each shape on its first call."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelmill.api.compiled_function import (
    Descriptors,
    NativeFunction,
    Runner,
    Settings,
    Tensors,
    convert_foreign_arrays,
    freeze_settings,
)
from kernelmill.api.operator_calls import OperatorCall
from kernelmill.execution import native
from kernelmill.ir.problem import Problem

RECORDERS: list[Callable[[OperatorCall], None]] = []


class Operator(NativeFunction[OperatorCall]):
    def __init__(
        self, resolver: Callable[..., OperatorCall], registry_key: str | None = None
    ) -> None:
        """`resolver` is one of the functions in `operator_calls`."""
        parameters = inspect.signature(resolver).parameters.values()
        tensor_names = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        super().__init__(resolver.__name__, tensor_names, registry_key)
        self.resolver = resolver
        self.setting_names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.listeners = RECORDERS

    def bind_arguments(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> tuple[Tensors, Settings]:
        """Splits the arguments of the public `function` into tensors and settings."""
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        tensors = tuple(bound.arguments[name] for name in self.tensor_names)
        settings = tuple(bound.arguments[name] for name in self.setting_names)
        return convert_foreign_arrays(self.tensor_names, tensors), freeze_settings(settings)

    def resolve_call(self, descriptors: Descriptors, settings: Settings) -> OperatorCall:
        return self.resolver(*descriptors, **dict(zip(self.setting_names, settings, strict=True)))

    def get_problem(self, call: OperatorCall) -> Problem:
        """Marks no input as constant, because the caller may change the weights between calls."""
        return replace(call.problem, weights=frozenset())

    def create_runner(self, signature: OperatorCall) -> Runner:
        specialization = native.get_specialization(self.get_problem(signature))
        return specialization.create_plan(signature.batch).run
