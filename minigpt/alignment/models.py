"""Loading a stage's initial model, and encoding prompts for it."""

from dataclasses import replace
from pathlib import Path

from minigpt.alignment.format import HEADERS, encode_conversation, encode_text, get_tokenizer, has_builtin_template
from minigpt.alignment.records import Prompt, to_messages, to_text
from minigpt.alignment.template import encode_end_of_turn
from minigpt.api import Model
from minigpt.loading import load
from minigpt.model.buffer import ParamBuffer
from minigpt.model.heads import ScalarHead
from minigpt.ops.backend import Backend
from minigpt.tokenizer import AddedToken, BPETokenizer, CharTokenizer
from minigpt.tokenizer.base import END_OF_TEXT


def encode_prompt(model: Model, prompt: Prompt, token_budget: float = float("inf")) -> list[int]:
    """Encode `prompt` as a conversation if `model` has the built-in chat template, and otherwise as plain text."""
    tokenizer = get_tokenizer(model)
    if has_builtin_template(model):
        return encode_conversation(tokenizer, to_messages(prompt), token_budget)[0]
    return encode_text(tokenizer, to_text(prompt)) or encode_end_of_turn(tokenizer)


def create_scalar_head(model: Model) -> ScalarHead:
    """Return a reward or value head for `model`, initialised to zero."""
    return ScalarHead(model.ops.zeros((model.config.n_embd, 1), model.precision_config.weight_dtype))


def load_initial_model(source: str | Path, ops: Backend, precision: str) -> Model:
    """Load the model `source` for training, and add an end-of-text token if its vocabulary has none."""
    model = load(source, ops, precision, quantise=False)
    return model if get_tokenizer(model).eot_id is not None else _add_end_of_text_token(model)


def _add_end_of_text_token(model: Model) -> Model:
    """Return a copy of `model` with an end-of-text token and, if it is character-level, the role headers' characters.

    New ids start at `token_count`, which includes the tokens with no embedding row. New rows are the mean embedding.
    """
    ops, original = model.ops, get_tokenizer(model)
    vocab, added, next_id = dict(original.vocab), list(original.added.values()), original.token_count
    if isinstance(original, CharTokenizer):
        for character in sorted(set("".join(HEADERS.values())) - set(vocab)):
            vocab[character] = next_id
            next_id += 1
    if END_OF_TEXT not in original.added:  # otherwise it keeps its id, and only needs an embedding row
        added.append(AddedToken(END_OF_TEXT, next_id))
    roles = original.roles | {"eos_token": END_OF_TEXT}
    tokenizer = (
        BPETokenizer(vocab, original.merges, ops, added, roles)
        if isinstance(original, BPETokenizer)
        else CharTokenizer(vocab, added, roles)
    )
    config = replace(model.config, vocab_size=max(model.config.vocab_size, tokenizer.vocab_size))
    weights = ParamBuffer(ops, config, model.weights.flat.dtype)
    with weights.editing() as named:
        for name, array in model.weights.named.items():
            named[name][: len(array)] = ops.to_numpy(array)
        embeddings = named["wte.weight"]
        embeddings[original.vocab_size : tokenizer.vocab_size] = embeddings[: original.vocab_size].mean(axis=0)
    return Model(ops, config, weights, tokenizer, model.precision, generation_config=model.generation_config)
