import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from minigpt_weights import WeightsError, read_config, read_tensors, write_model

CONFIG = {
    "vocab_size": 11,
    "n_positions": 8,
    "n_embd": 6,
    "n_layer": 1,
    "n_head": 2,
    "n_inner": 10,
    "layer_norm_epsilon": 1e-3,
    "variant": None,
}
SHAPES = {"wte.weight": (11, 6), "h.0.attn.c_attn.bias": (18,), "h.0.attn.c_proj.weight": (6, 6), "gain": ()}
TENSORS = {name: np.random.default_rng(0).normal(size=shape).astype("f4") for name, shape in SHAPES.items()}


def write_test_model(directory, tensors=TENSORS, **changes):
    write_model(directory, CONFIG | {"dropout": 0.1} | changes, tensors, eot_id=10)


def read_test_tensors(directory, dtype="f4"):
    into = {name: np.full(shape, np.nan, dtype) for name, shape in SHAPES.items()}
    read_tensors(directory, into)
    return into


def write_shards(directory):
    weight_map = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(weight_map.values()):
        save_file({name: TENSORS[name] for name in TENSORS if weight_map[name] == file}, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8")


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def test_write_and_read_round_trip(tmp_path):
    write_test_model(tmp_path / "new")
    assert read_config(tmp_path / "new") == CONFIG
    np.testing.assert_equal(read_test_tensors(tmp_path / "new"), TENSORS)
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["config.json", "model.safetensors"]


def test_transposed_view_is_saved_by_value(tmp_path):
    square = TENSORS["h.0.attn.c_proj.weight"].T
    write_test_model(tmp_path, {"square": square})
    np.testing.assert_array_equal(load_file(tmp_path / "model.safetensors")["square"], square)


@pytest.mark.parametrize("output_dtype", ["f4", "f8"])
@pytest.mark.parametrize("stored_dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16])
def test_every_float_dtype_is_read_exactly(tmp_path, monkeypatch, stored_dtype, output_dtype):
    monkeypatch.setattr("minigpt_weights.read.VALUES_PER_CHUNK", 13)
    rounded = {name: tensor.astype(stored_dtype) for name, tensor in TENSORS.items()}
    save_file(rounded, tmp_path / "model.safetensors")
    np.testing.assert_equal(
        read_test_tensors(tmp_path, output_dtype),
        {name: tensor.astype(output_dtype) for name, tensor in rounded.items()},
    )


def test_read_fills_strided_destination(tmp_path):
    write_test_model(tmp_path, {"wte.weight": TENSORS["wte.weight"]})
    destination = np.zeros((6, 11), "f4").T
    read_tensors(tmp_path, {"wte.weight": destination})
    np.testing.assert_array_equal(destination, TENSORS["wte.weight"])


@pytest.mark.parametrize("stored_dtype", ["f2", "f4"])
def test_read_allocates_no_tensor_copy(tmp_path, stored_dtype):
    tensor = np.ones((4096, 1024), stored_dtype)
    save_file({"wte.weight": tensor, "lm_head.weight": tensor}, tmp_path / "model.safetensors")
    into = {"wte.weight": np.empty(tensor.shape, "f4")}
    tracemalloc.start()
    read_tensors(tmp_path, into)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 3


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("tied_names", [["wte"], ["lm_head"], ["wte", "lm_head"]])
def test_read_accepts_prefix_masks_and_tied_head(tmp_path, prefix, tied_names):
    masks = {"h.0.attn.bias": np.ones((1, 1, 8, 8), bool), "h.0.attn.masked_bias": np.array(-1e4, "f4")}
    tensors = {prefix + name: tensor for name, tensor in (TENSORS | masks).items()}
    if "lm_head" in tied_names:
        tensors["lm_head.weight"] = TENSORS["wte.weight"]
    if "wte" not in tied_names:
        del tensors[prefix + "wte.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(read_test_tensors(tmp_path), TENSORS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": TENSORS["wte.weight"] + 1}, "lm_head.weight differs"),
        ({"lm_head.weight": TENSORS["wte.weight"][:5]}, "lm_head.weight differs"),
        ({"score.weight": np.ones(3, "f4")}, "unexpected tensor 'score.weight'"),
        ({"h.0.attn.c_attn.bias": None}, "missing tensor 'h.0.attn.c_attn.bias'"),
        ({"wte.weight": np.ones((6, 11), "f4")}, r"wte.weight has shape \(6, 11\).*\(11, 6\)"),
        ({"wte.weight": np.ones((11, 6), "i1")}, "'wte.weight' is I8"),
        ({"transformer.wte.weight": np.ones((11, 6), "f4")}, "stored twice"),
    ],
)
def test_invalid_tensor_is_rejected_by_name(tmp_path, change, message):
    save_file({name: t for name, t in (TENSORS | change).items() if t is not None}, tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=message):
        read_test_tensors(tmp_path)


def test_shards_load_and_missing_shard_is_rejected(tmp_path):
    write_shards(tmp_path)
    np.testing.assert_equal(read_test_tensors(tmp_path), TENSORS)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(WeightsError, match=r"cannot read .*model-00002-of-00002"):
        read_test_tensors(tmp_path)


@pytest.mark.parametrize("index", [{}, {"weight_map": {"wte.weight": "../other.safetensors"}}, []])
def test_invalid_shard_index_is_rejected(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    with pytest.raises(WeightsError, match=r"index\.json"):
        read_test_tensors(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 5, 40, -1])
def test_truncated_file_is_rejected(tmp_path, byte_count):
    write_test_model(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(WeightsError, match=r"model\.safetensors is truncated"):
        read_test_tensors(tmp_path)


def test_pickle_is_rejected_with_conversion_hint(tmp_path):
    with pytest.raises(WeightsError, match=r"has no model\.safetensors"):
        read_test_tensors(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(WeightsError, match=r"pytorch_model\.bin is a pickle.*save_pretrained"):
        read_test_tensors(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "llama"),
        ("activation_function", "gelu"),
        ("scale_attn_weights", False),
        ("scale_attn_by_inverse_layer_idx", True),
        ("add_cross_attention", True),
        ("pruned_heads", {"0": [1]}),
        ("n_head", 4),
        ("n_layer", True),
        ("n_embd", "6"),
        ("vocab_size", 0),
        ("n_inner", -1),
        ("layer_norm_epsilon", float("nan")),
        pytest.param("layer_norm_epsilon", 10**400, id="float overflow"),
    ],
)
def test_unsupported_config_field_is_rejected_by_name(tmp_path, name, value):
    write_test_model(tmp_path)
    edit_config(tmp_path, **{name: value})
    with pytest.raises(WeightsError, match=rf"config\.json: {name} is"):
        read_config(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_loads_with_bom_and_crlf(tmp_path, encoding):
    write_test_model(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert read_config(tmp_path) == CONFIG


def test_missing_or_invalid_config_is_rejected(tmp_path):
    with pytest.raises(WeightsError, match=r"cannot read .*config\.json"):
        read_config(tmp_path)
    (tmp_path / "config.json").write_text('{"n_embd": ', encoding="utf-8")
    with pytest.raises(WeightsError, match=r"config\.json is not valid JSON"):
        read_config(tmp_path)


def test_variant_is_not_labelled_gpt2(tmp_path):
    write_test_model(tmp_path, variant={"norm": "rms"})
    assert read_config(tmp_path)["variant"] == {"norm": "rms"}
    assert "gpt2" not in (tmp_path / "config.json").read_text(encoding="utf-8").lower()


def test_write_removes_stale_shards_and_uses_default_permissions(tmp_path):
    write_test_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    write_shards(tmp_path)
    (tmp_path / "notes.txt").touch()
    write_test_model(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_full_disk_preserves_existing_model(tmp_path, monkeypatch):
    write_test_model(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WeightsError, match="No space left"):
        write_test_model(tmp_path, {"wte.weight": np.ones((2, 6), "f4")}, vocab_size=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "alias", "value"),
    [
        ("n_head", "num_attention_heads", 3),
        ("n_embd", "hidden_size", 8),
        ("n_layer", "num_hidden_layers", 5),
        ("n_positions", "max_position_embeddings", 9),
    ],
)
def test_alias_overrides_size_and_is_named_in_errors(tmp_path, name, alias, value):
    write_test_model(tmp_path)
    edit_config(tmp_path, **{alias: value})
    assert read_config(tmp_path) == CONFIG | {name: value}
    edit_config(tmp_path, **{alias: "4"})
    with pytest.raises(WeightsError, match=f"{alias} is"):
        read_config(tmp_path)
