"""Convert a GPT-2 directory to each GGUF format, with llama.cpp's quantiser:  write_gguf SOURCE OUTPUT"""

import ctypes
import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors.numpy import load_file


def write_float32(source: Path, path: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # every engine receives token ids, not text
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for file in sorted(source.glob("*.safetensors")):
        for stored_name, tensor in load_file(file).items():
            name = stored_name.removeprefix("transformer.")
            if name.endswith((".attn.bias", ".masked_bias", "lm_head.weight")):
                continue
            output_major = tensor.T if name.startswith("h.") else tensor
            gguf_name = gguf_names.get_name(f"transformer.{name}", try_suffixes=(".weight", ".bias"))
            writer.add_tensor(gguf_name, np.ascontiguousarray(output_major, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(source: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    write_float32(source, output_directory / "F32.gguf")
    llama_cpp.llama_backend_init()
    for file_type in ("F16", "BF16", "Q8_0", "Q4_0"):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        if llama_cpp.llama_model_quantize(
            bytes(output_directory / "F32.gguf"), bytes(output_directory / f"{file_type}.gguf"), ctypes.byref(settings)
        ):
            sys.exit(f"llama.cpp could not quantise to {file_type}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
