"""A misspelt method of a user's backend is an error, since the inherited operation would run instead."""

from types import SimpleNamespace

import numpy as np
import pytest

import minigpt
from minigpt import Backend, MiniGPTError
from minigpt.backend import OPERATIONS

MISSPELLINGS = {
    "layernorm": "layer_norm",
    "LayerNorm": "layer_norm",
    "layer_norm_forward": "layer_norm",
    "layernorm_bwd": "layer_norm_backward",
    "gelu_backwards": "gelu_backward",
    "gleu": "gelu",
    "atention": "attention",
    "penalize": "penalise",
    "adam": "adamw",
    "tonumpy": "to_numpy",
    "sofmax": "softmax",
    "gahter": "gather",
    "gater_backward": "gather_backward",
}


def return_input(x):
    return x


@pytest.mark.parametrize("bases", [(), (Backend,)], ids=["plain", "subclass"])
@pytest.mark.parametrize(("name", "expected"), MISSPELLINGS.items())
def test_misspelt_method_error_suggests_operation(bases, name, expected):
    with pytest.raises(MiniGPTError, match=f"Custom defines '{name}'.* rename it to '{expected}'"):
        minigpt.get_backend(type("Custom", bases, {name: return_input}))


@pytest.mark.parametrize("wrap", [staticmethod, classmethod, lambda function: function])
def test_inherited_misspelling_is_rejected_on_every_base_class(backend, tiny_directory, wrap):
    mixin = type("Mixin", (), {"layernorm": wrap(return_input)})
    with pytest.raises(MiniGPTError, match="'layernorm'"):
        minigpt.load(tiny_directory, type("Custom", (mixin, minigpt.backend_class(backend)), {}))


def test_misspelt_instance_attribute_is_rejected():
    with pytest.raises(MiniGPTError, match="'layernorm'"):
        minigpt.get_backend(SimpleNamespace(gelu=return_input, layernorm=return_input))


@pytest.mark.parametrize(
    "name", ["_layernorm", "gelu2", "relu", "silu_backward", "rms_norm", "unpack", "pad", *OPERATIONS]
)
def test_helpers_and_operations_are_accepted(name):
    assert minigpt.get_backend(type("Custom", (Backend,), {"gelu": return_input, name: return_input})).name == "Custom"


HELPER_NAMES = ["log_softmax", "row_softmax", "softmax2", "softmax_forward", "softmax_backward", "soft_max", "softcap"]
HELPER_NAMES += ["gather_rows", "all_gather", "gathered", "gather_grad", "gate", "gate_backward", "scatter"]


@pytest.mark.parametrize("bases", [(), (Backend,)], ids=["plain", "subclass"])
@pytest.mark.parametrize("name", HELPER_NAMES)
def test_helper_resembling_softmax_or_gather_leaves_logits_unchanged(tiny_model, bases, name):
    ops = type("Custom", bases, {"gelu": staticmethod(Backend.gelu), name: return_input})
    np.testing.assert_array_equal(tiny_model(ops).logits([1, 2, 3]), tiny_model().logits([1, 2, 3]))
