"""Detect misspelt method names in a user-defined backend, which would silently fail to override an operation."""

import inspect
import re
from difflib import SequenceMatcher

from minigpt.errors import MiniGPTError

MIN_SIMILARITY = 0.82  # "penalize" and "adam" are above it; "relu" and "unpack" are below it
BUILTIN_PACKAGES = ("minigpt", "minigpt_kernels")
# These operations are also common steps of other operations, so a name such as `log_softmax` denotes a helper.
HELPER_NAME_PATTERN = re.compile("softmax|gather")


def validate_method_names(backend: object, interface: type) -> None:
    """Raise if `backend` has a public method whose name resembles a method of `interface` that it does not define."""
    user_methods = _get_user_methods(backend)
    expected_names = [name for name in dir(interface) if name[0] != "_" and callable(getattr(interface, name))]
    for name in sorted(user_methods.difference(expected_names)):
        if HELPER_NAME_PATTERN.search(_normalise_name(name)):
            continue
        similarity, expected = max((_compute_similarity(name, expected), expected) for expected in expected_names)
        if similarity >= MIN_SIMILARITY and expected not in user_methods:
            raise MiniGPTError(
                f"the backend {type(backend).__name__} defines {name!r}, which is not an operation and would not run:"
                f" rename it to {expected!r}, or to '_{name}' if it is a helper"
            )


def _get_user_methods(backend: object) -> set[str]:
    """Return the names of the public callables on `backend` and its user-defined classes."""
    user_classes = [cls for cls in type(backend).__mro__ if cls.__module__.partition(".")[0] not in BUILTIN_PACKAGES]
    namespaces = [getattr(backend, "__dict__", {}), *map(vars, user_classes)]
    return {
        name
        for namespace in namespaces
        for name, member in namespace.items()
        if not name.startswith("_") and not inspect.isclass(member) and (callable(member) or inspect.isroutine(member))
    }


def _compute_similarity(name: str, expected: str) -> float:
    """Return the 0-to-1 similarity of `name` to `expected`, ignoring case, underscores, transpositions and suffixes."""
    name, expected = _normalise_name(name), _normalise_name(expected)
    if name.endswith("backward") and expected.endswith("backward"):  # the shared suffix would dominate the score
        name, expected = name.removesuffix("backward"), expected.removesuffix("backward")
    return 1.0 if sorted(name) == sorted(expected) else SequenceMatcher(None, name, expected).ratio()


def _normalise_name(name: str) -> str:
    name = re.sub("(forward|fwd)$", "", name.lower().replace("_", ""))
    return re.sub("(bwd|grad)$", "backward", name)
