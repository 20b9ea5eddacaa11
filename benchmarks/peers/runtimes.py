"""The peers that run ONNX models. Each factory returns None for an unsupported model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.timing import Contender

Model = Path | bytes


def _create_onnxruntime_contender(
    model: Model, inputs: Sequence[np.ndarray], threads: int
) -> Contender | None:
    import onnxruntime as ort
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unsupported

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    try:
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Unsupported:
        return None
    # Bound once, so that a call neither converts nor allocates.
    binding = session.io_binding()
    for node_arg, array in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_cpu_input(node_arg.name, array)
    for node_arg in session.get_outputs():
        binding.bind_output(node_arg.name)
    return Contender(
        lambda: session.run_with_iobinding(binding), lambda _: binding.copy_outputs_to_cpu()
    )


def _create_openvino_contender(
    model: Model, inputs: Sequence[np.ndarray], threads: int
) -> Contender | None:
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # Pinning would persist and affect later contenders.
    }
    try:
        request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    except (RuntimeError, ov.frontend.OpConversionFailure):
        return None
    for index, array in enumerate(inputs):
        request.set_input_tensor(index, ov.Tensor(array))
    return Contender(
        lambda: request.infer(share_outputs=True),
        lambda _: [tensor.data.copy() for tensor in request.output_tensors],
    )


def _create_ncnn_contender(
    model: Model, inputs: Sequence[np.ndarray], threads: int
) -> Contender | None:
    from benchmarks.peers import ncnn_net

    return ncnn_net.create_contender(model, inputs, threads)


RUNTIMES = {
    "onnxruntime": _create_onnxruntime_contender,
    "openvino": _create_openvino_contender,
    "ncnn": _create_ncnn_contender,
}
