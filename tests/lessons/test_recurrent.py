def test_jordan_network_converges_to_its_cycle(lesson):
    findings = lesson("recurrent")["cycle"]
    assert findings["first"] > 0.3
    assert findings["last"] < 0.01
    assert findings["back"] > 0.9


def test_surprisal_peaks_at_word_boundaries(lesson):
    first, *later = lesson("recurrent")["letters"]["bits_by_place"]
    assert first > 4 * max(later)


def test_hidden_states_cluster_nouns_and_verbs(lesson):
    findings = lesson("recurrent")["words"]
    assert findings["nouns"] in findings["groups"]


def test_long_range_accuracy_ranks_elman_below_lstm_and_gpt(lesson):
    findings = lesson("recurrent")["memory"]
    elman, lstm, gpt = (findings["right"][name][-1] for name in ("Elman", "LSTM", "GPT"))
    assert elman < lstm <= gpt
    assert gpt > 0.9
    assert max(findings["weights"].values()) < 1.1 * min(findings["weights"].values())
