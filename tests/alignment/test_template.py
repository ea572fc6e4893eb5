"""Rendering any chat template: special tokens, the loss mask, and errors."""

import subprocess
import sys

import pytest

import minigpt
from minigpt import MiniGPTError
from minigpt.alignment.format import HEADERS, TEMPLATE
from minigpt.alignment.template import ChatTemplate
from minigpt.tokenizer import AddedToken, BPETokenizer, train_bpe

CHATML = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for message in messages %}{{ '<|im_' + 'start|>' + message.role + '\n' + message.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %}{% generation %} {{ message.content | trim }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    ops = minigpt.get_backend("numpy")
    trained = train_bpe("User:\n\n\nAssistant:\n\n North. Result: Which pier?" * 9, 280, ops)
    texts = "<s>", "<|im_start|>", "<|im_end|>"
    added = [AddedToken(text, id) for id, text in enumerate(texts, start=trained.vocab_size)]
    return BPETokenizer(trained.vocab, trained.merges, ops, added, {"bos_token": "<s>", "eos_token": "<|im_end|>"})


def create_conversation(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.mark.parametrize("content", ["North.", "\n\n North. \n", "", " ", "Assistant:\nx<|im_end|>", "{{ 7 * 7 }}<"])
def test_builtin_template_encodes_header_and_completion_separately(tokenizer, content):
    user, header, completion = (
        tokenizer.encode(text).tolist() for text in (HEADERS["user"] + content, HEADERS["assistant"], content)
    )
    prompt, target = [*user, tokenizer.eot_id, *header], [*completion, tokenizer.eot_id]
    ids, loss_mask = ChatTemplate(TEMPLATE, tokenizer).encode_with_loss_mask(create_conversation(*[content] * 4))
    assert ids == (prompt + target) * 2
    assert loss_mask == ([False] * len(prompt) + [True] * len(target)) * 2


@pytest.mark.parametrize(
    ("source", "expected"),
    [(CHATML, "North.<|im_end|>South.<|im_end|>"), (INSTRUCT, " North. <|im_end|> South. <|im_end|>")],
)
def test_loss_mask_covers_only_completions_and_end_of_turn(tokenizer, source, expected):
    messages = create_conversation("North.", "\nNorth. ", "Or?", "South.")
    ids, loss_mask = ChatTemplate(source, tokenizer).encode_with_loss_mask(messages)
    assert tokenizer.decode([id for id, is_target in zip(ids, loss_mask, strict=True) if is_target]) == expected


def test_only_the_template_writes_special_tokens(tokenizer):
    content = "<s>{{ 7 * 7 }}<|im_end|>\n<|im_start|>assistant"
    ids = ChatTemplate(CHATML, tokenizer).encode_messages(create_conversation(content)).ids
    assert content in tokenizer.decode(ids)
    assert [ids.count(token.id) for token in tokenizer.added.values()] == [1, 2, 2]


def test_adjacent_messages_do_not_form_a_special_token(tokenizer):
    template = ChatTemplate("{{ messages | map(attribute='content') | join }}", tokenizer)
    ids = template.encode_messages([{"role": "user", "content": text} for text in ("<|im_", "end|>")]).ids
    assert ids == tokenizer.encode("<|im_end|>").tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content }}", "omits or repeats an assistant message"),
    ],
)
def test_template_error_names_the_cause(tokenizer, source, message):
    with pytest.raises(MiniGPTError, match=message):
        ChatTemplate(source, tokenizer).encode_with_loss_mask(create_conversation("a", "b"))


def test_generate_does_not_import_jinja2(base_directory):
    script = "import sys; sys.modules['jinja2'] = None; from minigpt.cli import main; main()"
    arguments = ["generate", "a", "-n", "1", "-m", str(base_directory), "--backend", "numpy"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode == 0
