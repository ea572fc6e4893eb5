import pytest
import transformers

import minigpt
from minigpt.alignment import train_sft
from minigpt.alignment.format import encode_conversation, has_builtin_template
from minigpt.tokenizer import CharTokenizer, train_bpe

MESSAGES = [
    {"role": "system", "content": "Be {{ brief }}."},
    {"role": "user", "content": "\n  What is 6 * 7? "},
    {"role": "assistant", "content": "[calculator: 6 * 7]"},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": " It is 42, café."},
]
TEXT = "System:\nUser:\nAssistant:\nResult: " + " ".join(message["content"] for message in MESSAGES)


@pytest.mark.parametrize("tokenizer_type", ["bpe", "characters"])
def test_builtin_template_ids_match_transformers(tokenizer_type, tiny_model, tmp_path):
    tokenizer = train_bpe(TEXT, 290, minigpt.Backend()) if tokenizer_type == "bpe" else CharTokenizer.from_text(TEXT)
    tiny_model(tokenizer=tokenizer, vocab_size=tokenizer.vocab_size, n_positions=160).save(tmp_path / "base")
    train_sft([MESSAGES], tmp_path / "chat", model=tmp_path / "base", steps=1, backend="numpy")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat")
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert encode_conversation(minigpt.load(tmp_path / "chat", "numpy").tokenizer, MESSAGES)[0] == expected

    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "chat").save_pretrained(tmp_path / "resaved")
    reference.save_pretrained(tmp_path / "resaved")
    assert has_builtin_template(minigpt.load(tmp_path / "resaved", "numpy"))


def test_custom_template_ids_match_transformers(tiny_model, tmp_path):
    tokenizer = train_bpe(TEXT, 290, minigpt.Backend())
    tokenizer.chat_template = (
        "{{ eos_token }}{% for message in messages %}\n"
        "  {% if message.role == 'tool' %}{% continue %}{% endif %}\n"
        "{{ message.role }}\n{{ message.content | trim }}{{ eos_token }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    tiny_model(tokenizer=tokenizer, vocab_size=tokenizer.vocab_size).save(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert encode_conversation(minigpt.load(tmp_path, "numpy").tokenizer, MESSAGES)[0] == expected
