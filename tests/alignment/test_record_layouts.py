"""Records in the layouts of public data sets: all prompt text is used, or the record is rejected by field."""

import pytest

from minigpt import MiniGPTError
from minigpt.alignment.records import parse_demonstration, parse_prompt_record, parse_ranking, read_records
from minigpt.alignment.sft import SFT

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
TRANSCRIPT = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Which pier?\n\nAssistant:"


def create_messages(*turns):
    return [{"role": ROLES[turn[0]], "content": turn[2:]} for turn in turns]


def parse_record(record, parse):
    return read_records([record], parse)[0][1:]


EXCHANGE = create_messages("u Q", "a A")
EXCLUDED_EXCHANGE = [*create_messages("u X"), {"role": "assistant", "content": "Y", "weight": 0}]
PAIR = {"chosen": EXCHANGE, "rejected": create_messages("u Q", "a B")}
PIER = create_messages("u Hi.", "a Hello.", "u Which pier?")
STAGE_COMPLETIONS = [
    (parse_demonstration, {"answer": "A"}),
    (parse_ranking, {"chosen": "A", "rejected": "B"}),
    (parse_prompt_record, {}),
]


@pytest.mark.parametrize(("parse", "completions"), STAGE_COMPLETIONS)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"instruction": "I", "question": "Q"}, ["u I\n\nQ"]),
        ({"instruction": "I", "query": "Q", "context": "C"}, ["u I\n\nQ\n\nC"]),
        ({"instruction": "Q", "prompt": "Q"}, ["u Q"]),
        ({"system_prompt": "S", "question": "Q", "id": "niv.2"}, ["s S", "u Q"]),
        ({"query": "Q", "history": [["H", "R"]], "system": "S"}, ["s S", "u H", "a R", "u Q"]),
        ({"query": "Q", "history": create_messages("u H", "a R")}, ["u H", "a R", "u Q"]),
        ({"messages": EXCHANGE[:1], "tools": [{"name": "f"}]}, ['s Tools: [{"name": "f"}]', "u Q"]),
        ({"messages": EXCHANGE, "prompt": "q "}, ["u Q"]),
        ({"question": "Q", "source": "a web page", "meta": {"x": "y z"}, "_x": "y z", "remarks": "ok"}, ["u Q"]),
        ({"prompt": TRANSCRIPT}, ["u Hi.", "a Hello.", "u Which pier?"]),
    ],
)
def test_every_stage_uses_all_prompt_text(parse, completions, fields, expected):
    assert parse_record(fields | completions, parse)[0] == create_messages(*expected)


@pytest.mark.parametrize(("parse", "completions"), STAGE_COMPLETIONS)
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"instrution": "Give the plural.", "input": "mouse"}, "'instrution' is unknown"),
        ({"task": "Give the plural.", "input": "mouse"}, "'task' is unknown"),
        ({"instruction": "Summarise.", "text": "文章"}, "'text' is unknown"),
        ({"question": "Q", "choices": ["x", "y"]}, "'choices' is unknown"),
        ({"messages": EXCHANGE[:1], "context": "C"}, "context .* is not among the record's messages"),
        ({"Question": "Q", "question": "R"}, "question appears twice"),
    ],
)
def test_every_stage_rejects_unused_prompt_text_by_field(parse, completions, fields, message):
    with pytest.raises(MiniGPTError, match=message):
        parse_record(fields | completions, parse)


@pytest.mark.parametrize(
    ("parse", "record", "prompt", "completions"),
    [
        (
            parse_demonstration,
            {"instruction": "Q", "output": "A", "text": "### Task:\nQ\n### Reply:\nA"},
            ["u Q"],
            ["A"],
        ),
        (
            parse_demonstration,
            {"title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"]}},
            ["u Q\n\nC"],
            ["A"],
        ),
        (
            parse_demonstration,
            [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "A"},
            ],
            ["u Q", "a [f: 1]", "t 2"],
            ["A"],
        ),
        (parse_demonstration, {"text": "### Human: Q### Assistant: A"}, ["u Q"], ["A"]),
        (
            parse_demonstration,
            {"question": "Q", "answer": "Human: x\n\nAssistant: y"},
            ["u Q"],
            ["Human: x\n\nAssistant: y"],
        ),
        (parse_ranking, PAIR | {"prompt": "Q", "messages": EXCHANGE, "score_chosen": 8.0}, ["u Q"], ["A", "B"]),
        (parse_ranking, PAIR | {"system": "S"}, ["s S", "u Q"], ["A", "B"]),
        (parse_ranking, {"messages": EXCHANGE, "chosen": "A", "rejected": "B"}, ["u Q"], ["A", "B"]),
        (parse_prompt_record, {"question": "Q", "completion": "A", "label": False}, ["u Q"], []),
    ],
)
def test_public_layout_parses_to_prompt_and_completions(parse, record, prompt, completions):
    assert parse_record(record, parse) == (create_messages(*prompt), completions)


@pytest.mark.parametrize(
    ("parse", "record", "message"),
    [
        (parse_demonstration, {"input": "", "output": "A"}, "missing field instruction"),
        (parse_demonstration, {"prompt": "Q", "completion": "A", "label": 0}, "label is 0"),
        (parse_demonstration, [EXCHANGE[0], EXCHANGE[1] | {"weight": 0.5}], r"messages\[1\].weight must be 0"),
        (
            parse_demonstration,
            [EXCHANGE[0], EXCHANGE[1] | {"thinking": "T"}],
            r"messages\[1\].thinking is not supported",
        ),
        (parse_ranking, PAIR | {"prompt": "other"}, "lacks text of the record's prompt"),
        (parse_ranking, {"prompt": "Q", "responses": ["A", "B"], "ranking": [1, 0]}, "not indices into responses"),
    ],
)
def test_ambiguous_record_is_rejected(parse, record, message):
    with pytest.raises(MiniGPTError, match=message):
        parse_record(record, parse)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_transcript_equals_the_same_messages(newline):
    north, south = (f"{TRANSCRIPT} {completion}".replace("\n", newline) for completion in ("North.", "South."))
    for record in (
        {"chosen": north, "rejected": south},
        {"prompt": TRANSCRIPT, "chosen": " North.", "rejected": " South."},
    ):
        assert parse_record(record, parse_ranking) == (PIER, ["North.", "South."])
        assert parse_record(record, parse_prompt_record) == (PIER, [])
    for record in north, {"text": north}, {"completion": north}:
        assert parse_record(record, parse_demonstration) == (PIER, ["North."])
        assert parse_record(record, parse_prompt_record) == (PIER, [])


def test_loss_excludes_weight_zero_and_label_false(create_stage):
    records = [
        EXCLUDED_EXCHANGE + EXCHANGE + EXCLUDED_EXCHANGE,
        EXCLUDED_EXCHANGE,
        {"prompt": "Q", "completion": "B", "label": False},
        {"messages": EXCHANGE, "kto_tag": False},
        {"prompt": "Q", "completion": "C", "label": True},
    ]
    stage, _ = create_stage(SFT, records)
    targets = [stage.model.tokenizer.decode(item.targets) for item in stage.train_items]
    assert targets == ["A<|endoftext|>", "C<|endoftext|>"]
    assert len(read_records([PAIR, PAIR | {"label": False}], parse_ranking)) == 1


@pytest.mark.parametrize("literal", ["5", "0", "2.50", "1e3", "true"])
def test_scalar_answer_keeps_its_json_literal(tmp_path, literal):
    (path := tmp_path / "data.jsonl").write_text(f'{{"question": "Q", "input": NaN, "answer": {literal}}}')
    assert read_records(path, parse_demonstration)[0][1:] == (EXCHANGE[:1], [literal])


@pytest.mark.parametrize("line", ['["Hamlet"] who wrote it?', '["Hamlet" is a play] by whom?', '{"a": 1} is what?'])
def test_prompts_file_accepts_json_like_prefix(tmp_path, line):
    (path := tmp_path / "prompts.txt").write_text(f"{line}\nsecond\n")
    assert [record.prompt for record in read_records(path, parse_prompt_record)] == [line, "second"]


@pytest.mark.parametrize(("text", "message"), [('{"prompt": "a\n', "not valid JSON"), (TRANSCRIPT, "is a transcript")])
def test_structured_text_is_not_split_into_prompts(tmp_path, text, message):
    (path := tmp_path / "prompts.txt").write_text(text)
    with pytest.raises(MiniGPTError, match=message):
        read_records(path, parse_prompt_record)
