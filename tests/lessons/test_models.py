import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.lessons.table import read_table


def test_only_parabola_extrapolates(lesson):
    findings = lesson("models")
    assert findings["gravity"] == pytest.approx(9.81, rel=0.05)
    assert all(
        findings[name]["predicted"] > 10 * findings["parabola"]["predicted"] for name in ("line", "wave", "degree 8")
    )
    assert (
        findings["degree 8"]["fitted"]
        < findings["parabola"]["fitted"]
        < findings["line"]["fitted"]
        < findings["wave"]["fitted"]
    )


def test_fits_user_table_with_unsorted_rows(lesson, tmp_path):
    rows = [f"{year},{3 * year + (-1) ** year}" for year in np.random.default_rng(0).permutation(range(1990, 2030))]
    (tmp_path / "table.csv").write_text("\n".join(["year,cost in $ per $\\nope", *rows]))
    findings = lesson("models", data=[tmp_path / "table.csv"])
    assert findings["line"]["predicted"] == pytest.approx(1, rel=0.1)
    assert "gravity" not in findings


@pytest.mark.parametrize(
    "text",
    [
        "t,fall (m)\n1,2.5\n-3,4e1\n",
        '\ufeffMy ball\r\n\r\n"t","fall (m)",\r\n"1","2.5",\r\n,,\r\n-3, 40,\r\n',
        "t, fall (m)\n1, 2.5\n-3, 40\n",
        "sep=;\nt;fall (m)\n1;2,5\n−3;40",
        "t\tfall (m)\n# dropped by hand\n1\t2.5\n-3\t40\n",
        't   "fall (m)"\n 1   2.5\n-3   40\n',
    ],
)
def test_read_table_accepts_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    names, points = read_table(tmp_path / "table")
    assert (names, points.tolist()) == (["t", "fall (m)"], [[1, 2.5], [-3, 40]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,n/a\n2,3\n", "line 2: expected two numbers"),
        ("1,2\n3,\n", "line 2: expected two numbers"),
        ("x,y\n#N/A,1\n2,3\n", "line 2: expected two numbers"),
        ("x,y,note\n1,2,ok\n", "line 2: expected two numbers"),
        ("1,2,3\n4,5,6\n", "line 1: expected two numbers"),
        ("1;1,234\n2;3\n", "line 1: 1,234 is ambiguous"),
        ("1;2,5\n2;1.234\n", "line 2: 1.234 is ambiguous"),
        ("1,2\n3,1e999\n", "line 2: 1e999 is too large"),
        ("x,y\n1,2\n", "has 1 rows of two numbers, but needs at least 12"),
        ("", "has 0 rows"),
        ("1,2\n" * 12, "3 distinct x values, not 1"),
    ],
)
def test_rejects_invalid_tables(lesson, tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(MiniGPTError, match=message):
        lesson("models", data=[tmp_path / "table.csv"])


def test_larger_networks_have_lower_loss(lesson):
    nets = lesson("neurons")["nets"]
    losses = [net["loss"] for net in nets]
    assert losses == sorted(losses, reverse=True)
    assert nets[0]["right"] < 0.7
    assert nets[-1]["right"] > 0.93
