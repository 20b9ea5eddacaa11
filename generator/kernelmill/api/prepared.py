"""Functions with constant weights, which are packed only once."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from kernelmill.api import functions
from kernelmill.api.array_descriptors import Tensor
from kernelmill.api.compiled_function import Runner, Settings, Tensors, get_array_backend
from kernelmill.api.operator import Operator
from kernelmill.api.operator_calls import OperatorCall
from kernelmill.errors import create_mismatch_error
from kernelmill.execution import native

MAX_PACKED_COPIES = 4  # for each prepared function


def prepare(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> "Prepared":
    """`function` with all arguments but its first fixed: `prepare(conv2d, weight, padding=1)`.

    The tensors are copied, so later changes to them have no effect.
    """
    name = getattr(function, "__name__", "")
    if name not in functions.OPERATORS or function is not getattr(functions, name):
        raise create_mismatch_error(
            "function", f"kernelmill's {', '.join(functions.OPERATORS)}", repr(function)
        )
    try:
        tensors, settings = functions.OPERATORS[name].bind_arguments(
            function, None, *args, **kwargs
        )
    except TypeError as error:
        raise create_mismatch_error(
            "arguments", f"those of {name} after its first", error
        ) from None
    return Prepared(name, tensors[1:], settings)


class Prepared(Operator):
    """Call it with the function's first argument, of any shape. It can be pickled."""

    def __init__(self, name: str, weights: Tensors, settings: Settings) -> None:
        super().__init__(functions.OPERATORS[name].resolver, f"{name} {uuid4()}")
        self._weights = tuple(map(self._copy_tensor, self.tensor_names[1:], weights))
        self._settings = settings
        self._packed: dict[native.Specialization, native.Memory] = {}  # most recently used last

    def __call__(self, input: Tensor) -> Tensor:
        return functions.format_outputs(self.apply((input, *self._weights), self._settings))

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self.display_name, self._weights, self._settings)

    def _copy_tensor(self, name: str, tensor: Tensor) -> Tensor:
        if tensor is None:
            return None
        backend = get_array_backend(name, tensor)
        descriptor = backend.describe_array(name, tensor)
        copy, _ = backend.create_allocator(descriptor.get_dense_spec(descriptor.is_channels_last))()
        backend.to_numpy(copy)[...] = backend.to_numpy(tensor)  # bypasses autograd
        return copy

    def create_runner(self, signature: OperatorCall) -> Runner:
        specialization = native.get_specialization(signature.problem)
        plan = specialization.create_plan(signature.batch)

        def run(addresses: list[int]) -> None:
            packed = self._packed.get(specialization) or plan.pack(addresses)
            self._packed.pop(specialization, None)
            self._packed[specialization] = packed
            for evicted in list(self._packed)[:-MAX_PACKED_COPIES]:
                self._packed.pop(evicted, None)  # another thread may have evicted it
            plan.run(addresses, packed)

        return run
