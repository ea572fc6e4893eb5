import pytest

from minigpt import MiniGPTError
from minigpt.interpret import read_table

CANONICAL_CSV = 'label,sentence\n1,"Fine, ""café"" fun"\n0,Dull\n'


@pytest.fixture
def parse_table(tmp_path):
    def parse_table_contents(content, *classes):
        (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "table.csv", *classes)

    return parse_table_contents


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r").rstrip(),
        CANONICAL_CSV + "label,sentence\n",
        'sep=;\n"Reviews;;\n;;\nLabel ; SENTENCE;\n1,0;"Fine, ""café"" fun";\n;;\n\n0,00; Dull ;\n',
        'id\tText\tSentiment\n7\tFine, "café" fun\tPositive\n8\tDull\tNEGATIVE\n',
        ',"label", "sentence"\n0,TRUE, "Fine, ""café"" fun"\n1,FALSE, "Dull"\n',
        CANONICAL_CSV.replace("1,", "10,").replace("0,D", "9,D"),
        CANONICAL_CSV.replace("1,", "+1,").replace("0,", "-1,"),
        CANONICAL_CSV.replace("1,", "good,").replace("0,", "poor,"),
    ],
)
def test_format_variants_parse_identically(parse_table, content):
    table = parse_table(content)
    assert table.sentences == ['Fine, "café" fun', "Dull"]
    assert table.labels.tolist() == [1, 0]


def test_test_set_uses_the_training_classes(parse_table):
    assert parse_table("label,sentence\nspam,Buy\n", ("ham", "spam")).labels.tolist() == [1]
    with pytest.raises(MiniGPTError, match="'ham' or 'spam', not '1'"):
        parse_table(CANONICAL_CSV, ("ham", "spam"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("1,Fun\n0,Dull\n", "needs a header row.* starts with '1,Fun'"),
        ("label,sentence\n", "no rows"),
        ("label,label,sentence\n1,0,Fun\n", "two columns are named label"),
        ("label,sentence\n1,Fun\n1.0,Good\n", "every row has '1'"),
        (CANONICAL_CSV + '1,"Two\nlines"\n2,Odd\n', "line 6.* not '2'"),
        (CANONICAL_CSV + "1,Fun, really\n", "line 4: more cells than header columns"),
        (CANONICAL_CSV + "1\n", "line 4: the sentence is missing"),
        (CANONICAL_CSV + ",Fun\n", "line 4: the label is missing"),
        (CANONICAL_CSV + '1,"Never closed\n0,Dull\n', "line 4: .*must end with one"),
        (CANONICAL_CSV.encode("cp1252"), "not UTF-8"),
        ("label,sentence\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_malformed_table_is_rejected(parse_table, content, expected_message):
    with pytest.raises(MiniGPTError, match=expected_message):
        parse_table(content)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Great film', 'Dull"'], ['"Great film', 'Dull"']),
        (['"Great" film', '"Dull"'], ['"Great" film', '"Dull"']),
        (['"""Great"" film"', '"Dull\tfilm"'], ['"Great" film', "Dull\tfilm"]),
        (['"Great\nfilm"', "Dull"], ["Great\nfilm", "Dull"]),
    ],
    ids=["unclosed", "partial", "spreadsheet", "multiline"],
)
def test_tsv_quotes_are_literal_unless_they_enclose_every_cell(tmp_path, cells, expected):
    (path := tmp_path / "reviews.tsv").write_text(f"label\tsentence\n1\t{cells[0]}\n0\t{cells[1]}\n")
    assert read_table(path).sentences == expected
