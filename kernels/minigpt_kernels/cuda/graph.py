"""CUDA graphs for decode, which is launch-bound: Python takes longer to launch a kernel than the GPU takes to run it.

A step's calls are recorded once, with their arrays. Kernel fusion reduces a transformer block's ten kernels to five.
The calls are then captured in a CUDA graph, which runs with one launch and allocates nothing.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from minigpt_kernels.cuda import device
from minigpt_kernels.cuda.device import Array
from minigpt_kernels.cuda.launch import Call, record_calls


class CapturedGraph:
    """The CUDA graph of `step(*inputs)`. Calling it replays the step, and returns the same output array each time."""

    def __init__(self, step: Callable[..., Array], *inputs: Array) -> None:
        with record_calls() as calls:
            self.result = step(*inputs)
        self.calls = fuse_calls(calls, self.result)
        self._run_calls()  # warm-up: kernels are compiled and loaded on first use, which capture forbids
        self._launch_graph = device.capture_graph(self._run_calls)

    def _run_calls(self) -> None:
        for call in self.calls:
            call.run_call()

    def __call__(self) -> Array:
        self._launch_graph()
        return self.result


def fuse_calls(calls: list[Call], result: Array) -> list[Call]:
    """Fuse adjacent producer-consumer pairs in `calls` whose intermediate output has no other consumer."""
    arguments = [value for call in calls for value in call.arguments.values()]
    use_counts = Counter(array.data.ptr for array in [result, *filter(device.is_device_array, arguments)])
    fused_calls: list[Call] = []
    for call in calls:
        out = fused_calls[-1].arguments.get("out") if fused_calls else None
        if out is not None and use_counts[out.data.ptr] == 2 and (fused := _fuse_pair(fused_calls[-1], call)):
            fused_calls[-1] = fused
        else:
            fused_calls.append(call)
    return fused_calls


def _fuse_pair(producer: Call, consumer: Call) -> Call | None:
    """Fuse `producer` and `consumer` into one GEMV call with a prologue or epilogue. Return None if unsupported."""
    a, b = producer.arguments, consumer.arguments
    input_name = next(
        (name for name, x in b.items() if device.is_device_array(x) and x.data.ptr == a["out"].data.ptr), None
    )
    match producer.name, consumer.name, input_name:
        case "layer_norm", "gemv", "x":
            prologue = {"x": a["x"], "norm_gain": a["gain"], "norm_bias": a["bias"], "epsilon": a["epsilon"]}
            return consumer._replace(arguments=b | prologue)
        case "gemv", "gelu", "x" if not _has_epilogue(producer):
            return producer._replace(arguments=a | {"out": b["out"], "apply_gelu": np.int32(1)})
        case "gemv", "add", "update" if not _has_epilogue(producer):
            return producer._replace(arguments=a | {"out": b["out"], "residual": b["x"]})
    return None


def _has_epilogue(gemv_call: Call) -> bool:
    return gemv_call.arguments["residual"] is not None or bool(gemv_call.arguments["apply_gelu"])
