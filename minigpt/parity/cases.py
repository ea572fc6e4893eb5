"""The record types of the case table."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigpt.errors import MiniGPTError
from minigpt.ops.backend import Backend
from minigpt.parity.inputs import InputFactory, Invocation

EPSILON = 2.0**-23  # the machine epsilon of float32
MAX_SHAPE_PRODUCT = 10**13
MATRIX_PRECISIONS = {"rounded": "bfloat16", "bfloat16": "bfloat16", "int8": "int8", "int4": "int4"}


@dataclass(frozen=True)
class Case:
    """The arguments of an operation's `prepare_*` function, and the seed of its random inputs."""

    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def __str__(self) -> str:
        options = [key if value is True else f"{key}={value}" for key, value in self.options.items()]
        return " ".join(["×".join(map(str, self.shape)), *options, *[f"seed={self.seed}"] * bool(self.seed)])

    @property
    def precision(self) -> str:
        return MATRIX_PRECISIONS.get(self.options.get("matrix", ""), "float32")

    @property
    def is_smooth(self) -> bool:
        """Whether finite differences are valid: the case has no rounded matrix and no extreme values."""
        return not {"matrix", "values"} & self.options.keys()

    def is_supported_by(self, ops: Backend) -> bool:
        return self.precision in ops.precisions


def case(*shape: int, seed: int = 0, **options: Any) -> Case:
    """Create a Case from the sizes in `shape`, a `seed` and keyword `options`."""
    return Case(shape, options, seed)


@dataclass(frozen=True)
class OperationSpec:
    """The test specification of one operation: its invocation builder, tolerance and cases."""

    prepare_call: Callable[..., Invocation]  # takes an InputFactory, the sizes in order, and options by keyword
    epsilons: float | None  # the elementwise tolerance in units of EPSILON; None selects the normwise error
    cases: Sequence[Case] = ()  # small edge cases, which are cheap enough for an emulator
    large: Sequence[Case] = ()  # at the sizes of GPT-2; `bench` times these
    wide: Sequence[Case] = ()  # each size in turn at its maximum in gpt2-xl, with the other sizes small
    smoke: Sequence[Case] = ()  # the few that `auto` runs on a GPU before selecting it

    @property
    def name(self) -> str:
        return self.prepare_call.__name__.removeprefix("prepare_")

    @property
    def all_cases(self) -> list[Case]:
        return [*self.cases, *self.smoke, *self.wide, *self.large]

    @property
    def size_names(self) -> list[str]:
        """The name of each entry of a case's shape."""
        parameters = list(inspect.signature(self.prepare_call).parameters.values())[1:]
        return [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]

    def prepare_case(self, factory: InputFactory, case: Case) -> Invocation:
        self.validate_shape(case.shape)
        return self.prepare_call(factory, *case.shape, **case.options)

    def validate_shape(self, shape: tuple[int, ...]) -> None:
        actual, expected = ",".join(map(str, shape)), ",".join(self.size_names)
        if math.prod(shape) > MAX_SHAPE_PRODUCT:
            raise MiniGPTError(f"the shape {actual} is too large: the maximum product is {MAX_SHAPE_PRODUCT:.0e}")
        if len(shape) != len(self.size_names) or min(shape) < 1:
            raise MiniGPTError(f"the shape of {self.name} is {expected}, each at least 1, not {actual}")
