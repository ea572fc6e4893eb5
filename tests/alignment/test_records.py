import json

import pytest

from minigpt import MiniGPTError
from minigpt.alignment.records import parse_demonstration, parse_prompt_record, parse_ranking, read_records

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
OTHER, SYSTEM = {"role": "assistant", "content": "B"}, {"role": "system", "content": "S"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "1+1"}'}}]}
RECORDS = [{"prompt": "caf\u00e9\u2028", "completion": "A"}, {"Prompt": "Q", " COMPLETION": "B"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def parse_file(tmp_path, contents, parse, name="data.json"):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [record[1:] for record in read_records(tmp_path / name, parse)]


@pytest.mark.parametrize(
    ("parse", "record", "prompt", "completions"),
    [
        (parse_demonstration, {"messages": [SYSTEM, USER, ASSISTANT, USER]}, [SYSTEM, USER], ["A"]),
        (
            parse_demonstration,
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            [USER],
            ["A"],
        ),
        (
            parse_demonstration,
            [{"role": "User", "content": [{"type": "text", "text": "Q"}]}, CALL],
            [USER],
            ["[f: 1+1]"],
        ),
        (parse_demonstration, {"instruction": "Q", "input": "", "output": "A"}, [USER], ["A"]),
        (parse_demonstration, {"instruction": "Q", "input": None, "output": "A", "system": "S"}, [SYSTEM, USER], ["A"]),
        (parse_demonstration, {"instruction": "Q", "input": "I", "output": "A"}, [USER | {"content": "Q\n\nI"}], ["A"]),
        (parse_demonstration, {"prompt": [USER], "completion": [ASSISTANT]}, [USER], ["A"]),
        (parse_ranking, {"chosen": "A", "rejected": ""}, "", ["A", ""]),
        (parse_ranking, {"instruction": "Q", "output": "x", "chosen": "A", "rejected": "B"}, [USER], ["A", "B"]),
        (parse_ranking, {"prompt": "Q", "chosen": [USER, ASSISTANT], "rejected": [USER, OTHER]}, [USER], ["A", "B"]),
        (parse_ranking, {"prompt": "Q", "ranked": list("ABCDEFGHI")}, "Q", list("ABCDEFGHI")),
        (parse_prompt_record, "Q", "Q", []),
        (parse_prompt_record, {"chosen": [USER, ASSISTANT], "rejected": [USER, OTHER]}, [USER], []),
        (parse_prompt_record, {"messages": [USER, ASSISTANT]}, [USER], []),
    ],
)
def test_layout_parses_to_prompt_and_completions(parse, record, prompt, completions):
    assert read_records([record], parse)[0][1:] == (prompt, completions)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
        json.dumps(RECORDS, indent=2),
        json.dumps({"data": RECORDS}),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
)
def test_file_format_variants_parse_identically(tmp_path, text):
    assert parse_file(tmp_path, text, parse_demonstration) == [("caf\u00e9\u2028", ["A"]), ("Q", ["B"])]


def test_single_conversation_file_is_one_record(tmp_path):
    for value in ({"messages": [USER, ASSISTANT]}, [USER, ASSISTANT]):
        assert parse_file(tmp_path, json.dumps(value), parse_demonstration) == [([USER], ["A"])]


def test_csv_prompts_file_is_rejected(tmp_path):
    with pytest.raises(MiniGPTError, match="is a table"):
        parse_file(tmp_path, "label,sentence\n1,Good.", parse_prompt_record, "prompts.CSV")


def test_text_file_parses_to_one_prompt_per_line(tmp_path):
    records = parse_file(tmp_path, '\ufeff[draft] One \r\n\r\n"Two," he said\r\n42', parse_prompt_record, "prompts.txt")
    assert [prompt for prompt, _ in records] == ["[draft] One", '"Two," he said', "42"]
    assert parse_file(tmp_path, '["a", "b"]', parse_prompt_record, "prompts.txt") == [("a", []), ("b", [])]


@pytest.mark.parametrize(
    ("parse", "record", "message"),
    [
        (parse_demonstration, {"instruction": "Q"}, "missing field output"),
        (parse_demonstration, {"output": "A"}, "missing field instruction"),
        (parse_demonstration, {"prompt": "Q", "completion": [4]}, r"completion\[0\] must have a role"),
        (parse_demonstration, {"prompt": "Q", "completion": " "}, "completion is empty"),
        (parse_demonstration, {"instruction": "Q", "input": [], "output": "A"}, "input must be text"),
        (parse_demonstration, {"messages": [USER]}, "messages has no assistant message"),
        (parse_demonstration, {"messages": [USER, {"role": "bot", "content": "A"}]}, r"messages\[1\].role must be"),
        (parse_demonstration, {"messages": [{"role": "user"}]}, r"messages\[0\].content must be text"),
        (parse_demonstration, "Q", "must be an object"),
        (parse_ranking, {"chosen": "A"}, "missing field rejected"),
        (parse_ranking, {"chosen": "A", "rejected": None}, "missing field rejected"),
        (parse_ranking, {"ranked": ["A"]}, "ranked must list two or more"),
        (parse_ranking, {"ranked": ["A", None]}, r"ranked\[1\] must be text"),
        (
            parse_ranking,
            {"chosen": [USER, ASSISTANT], "rejected": [SYSTEM, OTHER]},
            "differ in their last message only",
        ),
        (parse_prompt_record, {"title": "Q"}, "missing field prompt"),
    ],
)
def test_invalid_record_error_names_location_and_field(tmp_path, parse, record, message):
    valid_line = json.dumps({"prompt": "Q", "completion": "A", "ranked": ["A", "B"]})
    with pytest.raises(MiniGPTError, match=rf"data.json, record 2 \(line 3\): .*{message}"):
        parse_file(tmp_path, f"{valid_line}\n\n{json.dumps(record)}\n", parse)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (LINES[0] + '\n{"prompt": "Q", "compl', "not valid JSON.*line 2"),
        ("[" * 100_000, "not valid JSON"),
        (LINES[0].encode("utf-16"), "not UTF-8"),
        (" \n", "contains no records"),
        ("[]", "contains no records"),
    ],
    ids=["truncated", "deeply nested", "UTF-16", "blank", "empty list"],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, contents, message):
    with pytest.raises(MiniGPTError, match=f"data.json.*{message}"):
        parse_file(tmp_path, contents, parse_demonstration)
