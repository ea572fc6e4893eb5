"""Decode graph capture and replay must not skip user-added model code."""

import logging
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.generation import capture
from minigpt.generation.runner import Chunk
from minigpt.model import gpt2


def generate_ids(model):
    return model.generate([1, 2, 3], 12, temperature=1, seed=0).ids.tolist()


def record_captures(model):
    captures, capture_step = [], model.ops.capture
    model.ops.capture = lambda *arguments: captures.append(arguments) or capture_step(*arguments)
    return captures


def test_unmodified_decode_step_is_captured_once(backend, tiny_model):
    model = tiny_model(backend)
    captures = record_captures(model)
    generate_ids(model)
    assert len(captures) == (0 if backend == "numpy" else 1)


def mutate_activation(ctx, out):
    out *= -3
    return out


def assign_output_slice(ctx, out):
    out[..., :10] = 5
    return out


def select_output_op(ctx, out):
    return ctx.ops.add(out, out) if out[-1].sum() > 0 else ctx.ops.gelu(out)


EDITS = {
    "arithmetic": lambda ctx, out: -3 * out,
    "function": lambda ctx, out: np.maximum(out, 0) * 4,
    "copy": lambda ctx, out: out[..., ::-1].copy(),
    "in place": mutate_activation,
    "by index": assign_output_slice,
    "branch": select_output_op,
    "another operation": lambda ctx, out: ctx.ops.dropout(out, 0.5, 1, 0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_added_array_code_runs_for_every_token(backend, tiny_model, monkeypatch, edit):
    stock, mlp = generate_ids(tiny_model()), gpt2.mlp

    def run_edited_mlp(ctx, *arguments):
        out, backward = mlp(ctx, *arguments)
        return edit(ctx, out), backward

    monkeypatch.setattr(gpt2, "mlp", run_edited_mlp)
    assert generate_ids(tiny_model(backend)) == generate_ids(tiny_model()) != stock


def test_debug_print_runs_for_every_token(backend, tiny_model, monkeypatch):
    seen, mlp = [], gpt2.mlp

    def run_printing_mlp(ctx, params, x, *arguments):
        seen.append(f"{x}")
        return mlp(ctx, params, x, *arguments)

    monkeypatch.setattr(gpt2, "mlp", run_printing_mlp)
    generate_ids(tiny_model(backend, n_layer=1))
    assert len(set(seen)) == 12


def create_subclass(base, gelu):
    return type("Custom", (base,), {"gelu": staticmethod(gelu)})()


def patch_instance(base, gelu):
    ops = base()
    ops.gelu = gelu
    return ops


def patch_class(base, gelu):
    cls = type("Custom", (base,), {})
    cls.gelu = staticmethod(gelu)
    return cls()


def override_capture(base, gelu):
    def capture(self, step, *inputs):
        return base.capture(self, step, *inputs)

    return type("Custom", (base,), {"gelu": staticmethod(gelu), "capture": capture})()


@pytest.mark.parametrize("override", [create_subclass, patch_instance, patch_class, override_capture])
def test_overridden_operation_runs_for_every_token(backend, tiny_model, override):
    custom = override(minigpt.backend_class(backend), lambda x: abs(x) * 3)
    reference = create_subclass(minigpt.Backend, lambda x: abs(x) * 3)
    assert generate_ids(tiny_model(custom)) == generate_ids(tiny_model(reference)) != generate_ids(tiny_model())


def test_edited_weights_take_effect_immediately(backend, tiny_model):
    model, other = tiny_model(backend), tiny_model(seed=1)
    before = generate_ids(model)
    with model.weights.editing() as named:
        for name, array in other.weights.named.items():
            named[name][...] = array
    assert generate_ids(model) == generate_ids(other) != before


def test_prefill_runs_the_last_mlp_on_the_last_tokens_only(backend):
    model = minigpt.create(minigpt.Config(vocab_size=11, n_positions=64, n_embd=20, n_layer=2, n_head=5), backend)
    prompts = np.random.default_rng(0).integers(0, 11, (2, 40))
    expected, row_counts, gelu = model.logits(prompts)[:, -1], [], model.ops.gelu
    model.ops.gelu = lambda x: row_counts.append(len(x)) or gelu(x)
    chunks = [Chunk(slot, 0, list(ids), 1) for slot, ids in enumerate(prompts)]
    logits = model.create_scheduler(2, 64).runner.run_forward(model.inference_params(), chunks)
    assert row_counts == [80, 2]
    np.testing.assert_allclose(model.ops.to_numpy(logits), expected, atol=1e-6)


def test_hook_disables_capture(tiny_model):
    model = tiny_model("numba")
    captures = record_captures(model)
    model.generate([1, 2], 3, hook={"embed": lambda name, x: None})
    assert captures == []


def test_eager_fallback_logs_the_operation_and_the_line_once(tiny_model, caplog):
    capture._log_fallback.cache_clear()
    model = tiny_model(create_subclass(minigpt.backend_class("numba"), abs))
    with caplog.at_level(logging.INFO, "minigpt"):
        generate_ids(model)
        generate_ids(model)
    source_lines = Path(gpt2.__file__).read_text(encoding="utf-8").splitlines()
    line = 1 + next(index for index, text in enumerate(source_lines) if "ops.gelu(pre_activation)" in text)
    assert [message for message in caplog.messages if "eagerly" in message] == [
        "decode steps run eagerly, which is slower than replaying them: "
        f"the Custom backend cannot capture its `gelu` (gpt2.py:{line})"
    ]
