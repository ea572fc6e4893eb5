"""Check a hand-written backward against its forward, by finite differences in float64.

Perturb an input by ±h along a random direction. The loss then changes at the rate gradient · direction. An error in
the gradient is missed only if it is orthogonal to that direction.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.model.buffer import ParamBuffer
from minigpt.model.context import DropoutState, ForwardContext
from minigpt.model.loss import backpropagate_cross_entropy, compute_log_probs, create_next_token_examples
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.parity.cases import Case
from minigpt.parity.checker import CheckResult, select_worst_result
from minigpt.parity.inputs import InputFactory
from minigpt.parity.table import get_operation_spec

STEP_SIZE = 1e-6
TOLERANCE = 1e-6  # float64's rounding, divided by the step, is near 1e-9. Sharp curvature adds up to 1e-7.


def check_gradient(name: str, case: Case, ops: Backend | None = None) -> CheckResult:
    """Check that the backward `name` is its forward's derivative, on `ops` (default: the reference) in float64."""
    if not name.endswith("_backward"):
        raise MiniGPTError(f"{name} is not a backward operation: name must end in _backward")
    ops = ops or Backend()
    backward, forward = get_operation_spec(name), get_operation_spec(name.removesuffix("_backward"))
    factory = InputFactory(ops, np.float64, case.seed)
    gradients = factory.run_invocation(backward.prepare_case(factory, case))
    d_out = factory.inputs["d_out"].original
    forward_options = {key: value for key, value in case.options.items() if key != "frozen"}  # a backward's option
    forward_case = Case(case.shape, forward_options, case.seed)
    forward_factory = InputFactory(ops, np.float64, case.seed)
    forward.prepare_case(forward_factory, forward_case)

    def compute_loss(input_name: str, perturbation: Array) -> float:
        overrides = {input_name: forward_factory.inputs[input_name].original + perturbation}
        perturbed = InputFactory(ops, np.float64, case.seed, overrides)
        return float((perturbed.run_invocation(forward.prepare_case(perturbed, forward_case))["out"] * d_out).sum())

    results = []
    for key, accumulated in gradients.items():
        # A parameter's gradient is added to its initial value.
        gradient = accumulated - factory.inputs[key].original if key in factory.inputs else accumulated
        loss = partial(compute_loss, key.removeprefix("d_"))
        error = _compute_gradient_error(loss, gradient, factory.create_rng("direction"))
        results.append(CheckResult(name, str(case), error, TOLERANCE, f"{key} is not the forward's derivative"))
    return select_worst_result(results)


def check_model_gradient(model: Model, seed: int = 0) -> CheckResult:
    """Check the gradient of each parameter of the small float64 `model`, with dropout and random target weights."""
    if model.precision != "float64":
        raise MiniGPTError(f"finite differences need a float64 model, not {model.precision}")
    rng, config = np.random.default_rng(seed), model.config
    batch = rng.integers(config.vocab_size, size=(2, min(config.n_positions, 7) + 1), dtype=np.int32)
    examples, target_weights = create_next_token_examples(batch), rng.standard_normal(batch[:, 1:].size)
    ctx = ForwardContext(model.ops, config, dropout=DropoutState(seed) if config.dropout else None)
    params, grads = model.get_training_params(), ParamBuffer(model.ops, config, np.float64)
    backpropagate_cross_entropy(ctx, params, examples, target_weights, grads.params)

    def compute_loss(parameter: Array, perturbation: Array) -> float:
        original = parameter.copy()
        parameter += perturbation
        try:
            return -float((compute_log_probs(ctx, params, examples) * target_weights).sum())
        finally:
            parameter[...] = original

    return select_worst_result(
        CheckResult(
            "model backward",
            f"{model.n_parameters:,} parameters",
            _compute_gradient_error(partial(compute_loss, parameter), grads.named[name], rng),
            TOLERANCE,
            f"the gradient of {name} is not the forward's derivative",
        )
        for name, parameter in model.weights.named.items()
    )


def compute_directional_derivative(loss: Callable[[Array], float], direction: Array) -> float:
    """Compute the directional derivative of `loss` by central differences. `loss` takes the perturbation."""
    return (loss(STEP_SIZE * direction) - loss(-STEP_SIZE * direction)) / (2 * STEP_SIZE)


def _compute_gradient_error(loss: Callable[[Array], float], gradient: Array, rng: np.random.Generator) -> float:
    direction = rng.standard_normal(gradient.shape)
    numerical, analytical = compute_directional_derivative(loss, direction), (gradient * direction).sum()
    error = abs(numerical - analytical) / (np.linalg.norm(gradient) + 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
