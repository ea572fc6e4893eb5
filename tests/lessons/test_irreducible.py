import itertools

import numpy as np

from minigpt.lessons.irreducible import compute_history, format_histories, rule_30, split_histories


def test_rule_30_truth_table_encodes_30():
    for number, cells in enumerate(itertools.product([0, 1], repeat=3)):
        assert rule_30(np.array(cells))[1] == 30 >> number & 1
    assert format_histories(compute_history(np.array([[0, 0, 1, 0, 0]]), 2)) == ["00100 01110 11001"]


def test_test_rows_are_disjoint_from_training_rows():
    train_histories, test_histories = split_histories(cell_count=10, steps=4)
    assert len(train_histories) > 10 * len(test_histories) > 0
    assert set(map(tuple, train_histories.reshape(-1, 10))).isdisjoint(map(tuple, test_histories[:, 0]))


def test_distant_row_requires_intermediate_rows(lesson):
    findings = lesson("irreducible")
    jump = findings["at_once"][str(findings["steps_ahead"])]
    assert findings["at_once"]["1"]["rows"] > 0.9
    assert jump["rows"] < 0.2
    assert jump["cells"] < 0.8
    assert findings["written_out"]["rows"] > 0.9
