"""Source edits to a copy of the package either apply to every code path or raise an error."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.model import fingerprint, gpt2, variant
from minigpt.model.buffer import list_parameters

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "changing-the-model.md").read_text(encoding="utf-8")
GPT2, PARAMS, CONFIG, LAYERS = (f"minigpt/model/{name}.py" for name in ("gpt2", "params", "config", "layers"))
RELU = "minigpt/ops/gelu.py", "def gelu(", "def gelu(x):\n    return x * (x > 0)\n\n\ndef unused("
RELU_BACKWARD = (
    "minigpt/ops/gelu.py",
    "def gelu_backward(",
    "def gelu_backward(d_out, x):\n    return d_out * (x > 0)\n\n\ndef unused(",
)
PREAMBLE = """
import sys; sys.modules["matplotlib"] = None
import numpy as np, minigpt, pytest
def create(backend, **fields): return minigpt.create(minigpt.Config(11, 8, 16, 2, 2, **fields), backend)
def raises(cause): return pytest.raises(minigpt.MiniGPTError, match=cause)
"""


def add_config_field(declaration):
    return CONFIG, "\n    def __post_init__", f"    {declaration}\n\n    def __post_init__"


GROUPED_QUERY_ATTENTION = [
    add_config_field("n_kv_head: int = 4"),
    (
        PARAMS,
        'create_linear(f"{name}.attn.c_attn", C, 3 * C, std)',
        'create_linear(f"{name}.attn.qkv", C, C + 2 * config.n_kv_head * config.head_size, std)',
    ),
    (
        GPT2,
        "    qkv = ctx.linear(normed, params.qkv)\n",
        """    grouped = ctx.linear(normed, params.qkv)
    N, C, D, group_size = len(x), ctx.config.n_embd, ctx.config.head_size, ctx.config.n_head // ctx.config.n_kv_head
    qkv = ops.zeros((N, 3 * C), x.dtype)
    qkv[:, :C] = grouped[:, :C]
    qkv[:, C:] = grouped[:, C:].reshape(N, -1, D).repeat(group_size, axis=1).reshape(N, 2 * C)
""",
    ),
    (
        GPT2,
        "        d_normed = ops.linear_backward(d_qkv,",
        """        d_grouped = ops.zeros(grouped.shape, x.dtype)
        d_grouped[:, :C] = d_qkv[:, :C]
        d_grouped[:, C:] = d_qkv[:, C:].reshape(N, -1, group_size, D).sum(axis=2).reshape(N, -1)
        d_normed = ops.linear_backward(d_grouped,""",
    ),
]
NO_POSITION_EMBEDDINGS = [
    (
        GPT2,
        '    position_embeddings = ctx.hook("pos_embed", None, ops.embedding(batch.positions, params.positions))\n',
        "",
    ),
    (GPT2, "ops.add(token_embeddings, position_embeddings)", "token_embeddings"),
    (GPT2, "        ops.embedding_backward(d_x, batch.positions, grads.positions)\n", ""),
    (PARAMS, 'create("wpe.weight", (config.n_positions, C), std=std)', "None"),
]


@pytest.fixture
def run_variant(tmp_path):
    """Return a function that applies (file, old, new) edits to a package copy, and runs a script in `tmp_path`."""

    def run_script(edits, script):
        shutil.copytree(ROOT / "minigpt", tmp_path / "minigpt", ignore=shutil.ignore_patterns("__pycache__"))
        for name, old, new in edits:
            source = (tmp_path / name).read_text(encoding="utf-8")
            assert source.count(old) == 1, f"{name} does not contain this exactly once:\n{old}"
            (tmp_path / name).write_text(source.replace(old, new), encoding="utf-8")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        command = sys.executable, "-c", PREAMBLE + script
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return process

    return run_script


def parse_guide_edits():
    edits = []
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        lines = diff.splitlines()
        edits.append((name, *("".join(line[1:] + "\n" for line in lines if line[:1] != other) for other in "+-")))
    return edits


def test_guide_variant_trains_saves_and_reloads(run_variant, tmp_path, backend):
    check_script, reload_script = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    train_script = f"""
from minigpt.training.pretraining import train_on_text
metrics = train_on_text(["input.txt"], "rms", backend="{backend}", steps=40, layers=2, width=16, context=16, warmup=5,
                        learning_rate=0.02, eval_tokens=256)
assert metrics["val_loss"] < 1.5, metrics
model = minigpt.load("rms", "{backend}")
assert abs(model.weights.named["h.1.mlp.scale"] - 1).max() > 0.05
assert "ln_f.bias" not in model.weights.named
ids = [1, 2, *model.generate([1, 2], 12, temperature=0).ids]
assert ids[2:] == minigpt.load("rms", "numpy").logits(ids).argmax(-1)[1:-1].tolist()
mixed_precision = minigpt.Trainer(minigpt.load("rms", "{backend}", "bfloat16"))
assert abs(mixed_precision.step([ids]) + model.score(ids).mean()) < 0.05
"""
    (tmp_path / "input.txt").write_text("The cat sat on the mat. The dog ran.\n" * 100, encoding="utf-8")
    assert "h.*.mlp.scale" in run_variant(parse_guide_edits(), check_script + train_script + reload_script).stdout
    assert json.loads((tmp_path / "rms" / "config.json").read_bytes())["model_type"] == "minigpt-variant"
    with pytest.raises(minigpt.MiniGPTError, match="changed architecture"):
        minigpt.load(tmp_path / "rms")


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/formats/format-*.tar.xz")), ids=lambda path: path.name)
def test_variant_saved_by_a_release_loads_with_the_same_edits(run_variant, tmp_path, archive):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_bytes())
    script = f'print(minigpt.load("variant", "numpy").logits({expected["ids"]})[-1, :8].tolist())'
    actual = json.loads(run_variant(parse_guide_edits(), script).stdout)
    np.testing.assert_allclose(actual, expected["variant_logits"], atol=1e-5)


def test_grouped_query_attention_trains_decodes_quantises_and_reloads(run_variant, backend):
    script = f"""
model = minigpt.create(minigpt.Config(11, 16, 32, 2, 8, n_kv_head=4), "{backend}")
assert model.weights.named["h.0.attn.qkv.weight"].shape == (32, 64)
ids, trainer = [1, 2, 3, 4, 5, 4, 3, 2, 1], minigpt.Trainer(model, 0.01)
for _ in range(60):
    trainer.step([ids])
model.save("grouped")
for precision in "float32", "bfloat16":
    assert minigpt.load("grouped", "{backend}", precision).generate([1], 8, temperature=0).ids.tolist() == ids[1:]
keys = model.activations(ids, "blocks.1.attn.k")["blocks.1.attn.k"]
np.testing.assert_array_equal(keys[:, 0::2], keys[:, 1::2])
"""
    run_variant(GROUPED_QUERY_ATTENTION, script)


def test_parallel_block_generates_and_trains_with_a_loss_mask(run_variant, backend):
    edits = [
        (GPT2, 'x = ctx.hook("resid_pre", layer, x)', 'x = block_input = ctx.hook("resid_pre", layer, x)'),
        (GPT2, "mlp(ctx, params.mlp, x, layer)", "mlp(ctx, params.mlp, block_input, layer)"),
        (
            GPT2,
            "d_x = select_backward(ops.add(d_x, mlp_backward(d_mlp_output, grads.mlp)))",
            "d_mlp = mlp_backward(d_mlp_output, grads.mlp)",
        ),
        (GPT2, "return ops.add(d_x, attention_backward(", "return ops.add(ops.add(d_x, d_mlp), attention_backward("),
    ]
    script = f"""
from minigpt.model.loss import backpropagate_cross_entropy, create_completion_example
model = create("{backend}")
ids = [1, 2, 3, 4, *model.generate([1, 2, 3, 4], 3, temperature=0).ids]
assert ids[4:] == model.logits(ids).argmax(-1)[3:-1].tolist()
masked, weighted = minigpt.Trainer(model), minigpt.Trainer(model)
examples = [create_completion_example(ids[:4], ids[4:])]
backpropagate_cross_entropy(model.create_training_context(), masked.params, examples, 1, masked.grads)
weighted.accumulate_gradients(np.array([ids]), np.array([[0, 0, 0, 1, 1, 1]]))
actual, expected = (model.ops.to_numpy(trainer.grads.tokens) for trainer in (masked, weighted))
np.testing.assert_allclose(actual, expected, atol=1e-5)
"""
    run_variant(edits, script)


def test_source_replaced_after_import_is_not_recorded_as_unmodified(run_variant):
    script = """
import os, pathlib, subprocess
minigpt.Model  # loads the unedited code
path = pathlib.Path("minigpt/ops/gelu.py")
path.write_text(path.read_text(encoding="utf-8") + "gelu = abs", encoding="utf-8")
for source in pathlib.Path("minigpt").rglob("*.py"):
    os.utime(source, (1, 1))  # as `mv` and `cp -p` can leave it
create("numpy")
command = "import time; time.sleep(1.1); import minigpt; minigpt.create(minigpt.Config(11, 8, 16, 2, 2), 'numba')"
assert "--backend numpy" in subprocess.run([sys.executable, "-c", command], capture_output=True, text=True).stderr
"""
    run_variant([], script)


def test_function_patched_in_memory_changes_the_quantisation_key(monkeypatch):
    config, mlp = minigpt.Config(n_head=2), gpt2.mlp
    assert variant.get_architecture_key(config) == "gpt2"
    monkeypatch.setattr(gpt2, "mlp", lambda ctx, params, x, layer: mlp(ctx, params, x**2, layer))
    assert variant.get_architecture_key(config) != "gpt2"


def test_width_dependent_field_is_checked_at_config_sizes(run_variant):
    edits = [
        add_config_field("padded_width: int = 24"),
        (
            GPT2,
            "    return logits, backward",
            "    assert ctx.config.padded_width == ctx.config.n_embd\n    return logits, backward",
        ),
    ]
    script = """
model = minigpt.create(minigpt.Config(11, 8, 24, 2, 2), "numba")
minigpt.Trainer(model).step([[1, 2, 3]])
model.save("wide")
np.testing.assert_array_equal(minigpt.load("wide", "numba").logits([1]), model.logits([1]))
"""
    run_variant(edits, script)


def test_pretrained_weights_load_and_only_added_parameter_is_trained(run_variant, tiny_directory, tmp_path):
    np.save(tmp_path / "expected.npy", minigpt.load(tiny_directory, "numpy").logits([1, 2, 3]))
    script = f"""
model = minigpt.load({str(tiny_directory)!r}, "numpy")
np.testing.assert_array_equal(model.logits([1, 2, 3]), np.load("expected.npy"))
before = {{name: array.copy() for name, array in model.weights.named.items()}}
minigpt.Trainer(model, freeze=["*.weight", "*.bias"]).step([[1, 2, 3]])
print(*(name for name, array in model.weights.named.items() if not np.array_equal(array, before[name])))
"""
    process = run_variant(parse_guide_edits()[2:], script)
    assert "newly initialised parameters: h.*.mlp.scale\n" in process.stderr
    assert process.stdout.split() == ["h.0.mlp.scale", "h.1.mlp.scale"]


def test_pretrained_tensor_with_a_changed_shape_is_rejected(run_variant, tiny_directory):
    edit = CONFIG, "4 * self.n_embd", "2 * self.n_embd"
    run_variant([edit], rf'with raises(r"stores h.\d.mlp.*rename"): minigpt.load({str(tiny_directory)!r}, "numpy")')


def test_model_without_position_embeddings_runs_and_lists_its_activations(run_variant, tiny_directory):
    script = f"""
model = minigpt.load({str(tiny_directory)!r}, "numba")
activations = model.activations([1, 2, 1])
assert "pos_embed" not in activations
np.testing.assert_array_equal(activations["blocks.0.resid_pre"], activations["embed"])
with raises("no activation 'pos_embed'"): model.activations([1], "pos_embed")
with raises("no activation 'pos_embed'"): model.generate([1], hook={{"pos_embed": print}})
expected_loss = -model.score([1, 2, 3]).mean()
assert minigpt.Trainer(model).step([[1, 2, 3]]) == pytest.approx(expected_loss)
"""
    assert "unused parameters: wpe.weight\n" in run_variant(NO_POSITION_EMBEDDINGS, script).stderr


def test_edited_operation_runs_on_numpy_and_is_rejected_by_kernels(run_variant, tmp_path, tiny_directory):
    script = f"""
minigpt.Trainer(create("numpy")).step([[1, 2, 3]])
with raises("--backend numpy"): create("numba")
minigpt.load({str(tiny_directory)!r}, "numpy").save("relu")
"""
    assert "code was changed" in run_variant([RELU, RELU_BACKWARD], script).stderr
    with pytest.raises(minigpt.MiniGPTError, match="changed architecture"):
        minigpt.load(tmp_path / "relu")


def test_missing_backward_edit_prevents_training(run_variant):
    script = """
model = create("numpy")
model.generate([1])
with raises("c_fc.weight"): minigpt.Trainer(model)
"""
    run_variant([RELU], script)


@pytest.mark.parametrize(
    "edit",
    [
        ("minigpt/ops/adam.py", "m / (np.sqrt(v) + step.epsilon)", "np.sign(m)"),
        ("minigpt/ops/dropout.py", ">= rate", ">= 2 * rate"),
    ],
)
def test_training_only_edit_is_rejected_by_kernels(run_variant, edit):
    run_variant([edit], 'minigpt.Trainer(create("numpy"))\nwith raises("numpy"): minigpt.Trainer(create("numba"))')


def test_edit_that_decoding_would_skip_is_rejected(run_variant):
    edit = LAYERS, "ops.attention(qkv,", "ops.attention(2 * qkv,"
    run_variant([edit], 'with raises("when it decodes"): create("numpy")')


def test_added_config_field_is_saved_and_can_be_overridden(run_variant, tmp_path):
    edits = [
        add_config_field("logit_scale: int = 1"),
        (GPT2, "    return logits, backward", "    return logits * ctx.config.logit_scale, backward"),
    ]
    script = """
model = create("numpy", logit_scale=3)
model.save("scaled")
np.testing.assert_array_equal(minigpt.load("scaled", "numpy").logits([1]), model.logits([1]))
doubled = minigpt.load("scaled", "numpy", config_fields={"logit_scale": 6})
np.testing.assert_array_equal(doubled.logits([1]), 2 * model.logits([1]))
with raises("'n_head' is not a field that was added"): minigpt.load("scaled", config_fields={"n_head": 1})
"""
    run_variant(edits, script)
    with pytest.raises(minigpt.MiniGPTError, match=r"changed architecture.*logit_scale"):
        minigpt.load(tmp_path / "scaled")


def test_unedited_code_is_gpt2():
    config = minigpt.Config(n_layer=2, n_inner=100)
    assert fingerprint.detect_variant(config) is None
    assert max(variant.gradient_errors().values()) < 1e-6
    assert {name: spec.shape for name, spec in list_parameters(config).items()} == fingerprint.list_gpt2_shapes(config)


def test_second_process_loads_unmodified_code_without_reference_models(tiny_directory):
    script = "import sys, minigpt; minigpt.load(sys.argv[1], 'numpy'); print(len(minigpt.model.variant._variants))"
    subprocess.run([sys.executable, "-c", script, tiny_directory], check=True, capture_output=True)
    assert subprocess.check_output([sys.executable, "-c", script, tiny_directory], text=True).strip() == "0"


def test_edit_to_one_deep_layer_is_saved_as_a_variant(monkeypatch, tiny_model, tmp_path):
    model, mlp = tiny_model(), gpt2.mlp
    monkeypatch.setattr(gpt2, "mlp", lambda ctx, params, x, layer: mlp(ctx, params, x**2 if layer == 47 else x, layer))
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["model_type"] == "minigpt-variant"


def test_edit_to_distant_tokens_is_detected(monkeypatch):
    tri = np.tri
    monkeypatch.setattr(np, "tri", lambda T, S, k, dtype: tri(T, S, k, dtype) & ~tri(T, S, k - 512, dtype))
    assert fingerprint.detect_variant(minigpt.Config(n_head=2))["sizes"] == "fitting"
