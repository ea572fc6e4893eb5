"""Text files, directories, the validation split and the token cache."""

import os
import stat
import tracemalloc

import numpy as np
import pytest

from minigpt import MiniGPTError, get_backend
from minigpt.tokenizer import CharTokenizer, train_bpe
from minigpt.training import corpus, text_file, token_cache
from minigpt.training.corpus import Corpus
from minigpt.training.split import split_tokens

TEXT = "It's a naïve 🙂 test,  isn't it?\n\n  Yes.\n" * 5
BPE = train_bpe(TEXT, 280, get_backend("numpy"))


def load_ids(paths, tokenizer=BPE, **options):
    tokens = Corpus(paths).load_tokens(tokenizer, tokenizer.vocab_size, **options)
    return tokens.read_windows([0], len(tokens))[0].tolist()


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


@pytest.mark.parametrize("chunk_size", [1, 3, 7, 2**20])
@pytest.mark.parametrize("contents", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")])
def test_ids_do_not_depend_on_chunk_size_byte_order_mark_or_line_endings(tmp_path, monkeypatch, chunk_size, contents):
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", chunk_size)
    assert load_ids([write_file(tmp_path / "a.txt", contents)]) == BPE.encode(TEXT).tolist()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("café".encode("latin-1"), "is not UTF-8 text: save it"),
        ("cafe".encode("utf-16"), "is not UTF-8 text: save it"),
        ("cafe".encode("utf-16-le"), "contains NUL bytes, so it is a binary file or UTF-16"),
        (bytes(range(256)), "contains NUL bytes, so it is a binary file"),
        (b"\x1f\x8b\x08\x00", "is a gzip archive"),
        (b"%PDF-1.7\n\xe2\xe3", "is a PDF document"),
    ],
)
def test_error_names_the_file_that_is_not_utf8_and_the_cause(tmp_path, contents, message):
    write_file(tmp_path / "good.txt", TEXT)
    write_file(tmp_path / "bad.txt", contents)
    with pytest.raises(MiniGPTError, match=rf"bad\.txt {message}"):
        Corpus([tmp_path])


def test_directory_yields_sorted_texts_and_logs_skipped_entries(tmp_path, caplog):
    for name, contents in {"b.TXT": "two", "a/z.md": "one", "c.txt": "", "d.jpg": b"\xff", ".git/x.txt": "no"}.items():
        write_file(tmp_path / name, contents)
    for name, contents in {"merges.txt": "no", "model.safetensors": "", "notes.txt": "three"}.items():
        write_file(tmp_path / "run" / name, contents)
    assert BPE.decode(load_ids([tmp_path])) == "one<|endoftext|>two<|endoftext|>three"
    for name in ".git", "d.jpg", "merges.txt", "model.safetensors":
        assert name in caplog.text


def test_symlinked_directories_are_read_once_and_cycles_are_logged(tmp_path, caplog, require_posix):
    write_file(tmp_path / "data" / "a.txt", "one")
    write_file(tmp_path / "external" / "b.txt", "two")
    write_file(tmp_path / "unrelated.txt", "no")
    links = {
        "data/linked": "external",
        "data/linked-again": "external",
        "data/parent": ".",
        "data/self": "data",
        "external/back": "data",
        "data/broken.txt": "missing",
        "data/loop": "data/loop",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert BPE.decode(load_ids([tmp_path / "data"])) == "one<|endoftext|>two"
    for name in "linked-again", "parent", "self", "linked/back", "broken.txt", "loop":
        assert name in caplog.text


def test_version_1_lists_the_files_that_format_1_runs_were_trained_on(tmp_path, require_posix):
    for name in "data/a.txt", "data/run/notes.txt", "data/run/model.safetensors", "data/run/sub/c.txt", "other/b.txt":
        write_file(tmp_path / name, "text")
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "other")
    assert [path.name for path in Corpus([tmp_path / "data"], version=1).files] == ["a.txt", "c.txt"]


def split_texts(directory, texts, version=2):
    paths = [write_file(directory / f"{index:04}.txt", text) for index, text in enumerate(texts)]
    tokenizer = CharTokenizer.from_text(texts)
    subsets = split_tokens(Corpus(paths).load_tokens(tokenizer, tokenizer.vocab_size), 0.25, version)
    return [tokenizer.decode(subset.read_windows([0], len(subset))[0]) for subset in subsets]


def test_validation_set_is_the_end_of_every_file(tmp_path):
    texts = ["", "abcD", "efghijKL", "", "mnoP", ""]
    assert split_texts(tmp_path, texts) == ["abcefghijmno", "DKLP"]
    assert split_texts(tmp_path, texts, version=1) == ["abcDefghijKL", "mnoP"]


def test_short_documents_are_not_split(tmp_path):
    training_text, validation_text = split_texts(tmp_path, ["<ab>", "<ab>", "<ab>", "<cd>"] * 64)
    assert training_text == "<ab>" * 192
    assert validation_text == "<cd>" * 64


def test_special_token_is_encoded_only_if_enabled(tmp_path):
    file = write_file(tmp_path / "a.txt", "a<|endoftext|>b")
    assert load_ids([file]) == BPE.encode("a<|endoftext|>b", allow_special=False).tolist()
    assert load_ids([file], special=True) == [*BPE.encode("a"), BPE.eot_id, *BPE.encode("b")]


def test_unreadable_input_is_rejected_with_its_path(tmp_path):
    with pytest.raises(MiniGPTError, match=r"holds no \.txt"):
        Corpus([tmp_path])
    with pytest.raises(MiniGPTError, match=r"no such file or directory: .*missing\.txt"):
        Corpus([tmp_path / "missing.txt"])
    with pytest.raises(MiniGPTError, match=r"empty\.txt is empty"):
        Corpus([write_file(tmp_path / "empty.txt", "\ufeff")])
    with pytest.raises(MiniGPTError, match=r"odd\.txt: the character 'é'"):
        load_ids([write_file(tmp_path / "odd.txt", "abé")], CharTokenizer.from_text("ab"))


def test_ids_wider_than_16_bits_are_preserved(tmp_path):
    tokenizer = CharTokenizer({"a": 0, "b": 70_000})
    assert load_ids([write_file(tmp_path / "a.txt", "bab")], tokenizer) == [70_000, 0, 70_000]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MIN_CACHED_LENGTH", 0)
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


CORRUPTIONS = {
    "empty": lambda contents: b"",
    "truncated": lambda contents: contents[:100],
    "last-byte-missing": lambda contents: contents[:-1],
    "zeroed": lambda contents: bytes(len(contents)),
    "one-id-zeroed": lambda contents: contents[:70] + bytes(2) + contents[72:],
    "tail-zeroed": lambda contents: contents[:-30] + bytes(30),
    "extended": lambda contents: contents + bytes(2),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_entry_is_rebuilt(tmp_path, cache_directory, caplog, corruption):
    expected = load_ids([path := write_file(tmp_path / "a.txt", TEXT)])
    (entry,) = cache_directory.glob("*.ids")
    contents = entry.read_bytes()
    entry.write_bytes(CORRUPTIONS[corruption](contents))
    assert load_ids([path]) == expected
    assert entry.read_bytes() == contents
    assert "rebuilding" in caplog.text


def test_cache_is_written_and_verified_in_bounded_memory(cache_directory):
    def write_ids(file):
        file.writelines(bytes(2**20) for _ in range(32))
        return {}

    tracemalloc.start()
    token_cache.open_entry("key", write_ids)
    token_cache.open_entry("key", None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 2**20


def get_modes(directory):
    return stat.S_IMODE(directory.stat().st_mode), {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}


def test_new_cache_is_private(tmp_path, cache_directory, require_posix):
    umask = os.umask(0)
    try:
        load_ids([write_file(tmp_path / "a.txt", TEXT)])
    finally:
        os.umask(umask)
    assert get_modes(cache_directory) == (0o700, {0o600})


def test_world_readable_cache_becomes_private_even_if_unused(tmp_path, cache_directory, monkeypatch, require_posix):
    monkeypatch.setattr(corpus, "MIN_CACHED_LENGTH", 10**6)
    for name in "old.ids", "draft":
        write_file(cache_directory / name, "ids").chmod(0o644)
    cache_directory.chmod(0o755)
    load_ids([write_file(tmp_path / "a.txt", TEXT)])
    assert get_modes(cache_directory) == (0o700, {0o600})


def test_unwritable_cache_is_reported_only_if_it_is_needed(tmp_path, cache_directory, monkeypatch):
    write_file(cache_directory.parent, "a file, not a directory")
    path = write_file(tmp_path / "a.txt", TEXT)
    with pytest.raises(MiniGPTError, match=r"cannot cache tokens .*set MINIGPT_CACHE"):
        load_ids([path])
    monkeypatch.setattr(corpus, "MIN_CACHED_LENGTH", 10**6)
    assert load_ids([path]) == BPE.encode(TEXT).tolist()


def test_cache_keeps_file_ends_and_skipped_characters(tmp_path, cache_directory):
    paths, tokenizer = (
        [write_file(tmp_path / "a.txt", "aéb"), write_file(tmp_path / "b.txt", "éa")],
        CharTokenizer.from_text("ab"),
    )
    for _ in range(2):
        tokens = Corpus(paths).load_tokens(tokenizer, 2, skip_unknown=True)
        assert tokens.file_ends == [2, 3]
        assert tokens.skipped_characters == {"é": 2}
    with pytest.raises(MiniGPTError, match="'é'"):
        load_ids(paths, tokenizer)


def test_cache_is_keyed_by_text_and_tokenizer_and_evicts_old_entries(tmp_path, cache_directory, monkeypatch):
    file = tmp_path / "a.txt"
    for text in ("abc", "cba", "bac"):
        for tokenizer in (CharTokenizer.from_text("abc"), CharTokenizer.from_text(" abc"), BPE):
            np.testing.assert_array_equal(load_ids([write_file(file, text)], tokenizer), tokenizer.encode(text))
    assert len(list(tmp_path.glob("cache/tokens/*.ids"))) == token_cache.MAX_ENTRY_COUNT
    expected = load_ids([file])
    monkeypatch.setattr(BPE, "encode", None)
    assert load_ids([file]) == expected


def test_log_message_escapes_a_directory_name(cli, tiny_directory, tmp_path, require_posix):
    (directory := tmp_path / "\x1b[2J").mkdir()
    for name in "a.txt", "b.dat":
        (directory / name).write_text("abc")
    outcome = cli("eval", directory, "--model", tiny_directory, "--backend", "numpy")
    assert outcome.code == 0
    assert "\\x1b[2J: skipped 1" in outcome.err
    assert "\x1b" not in outcome.err
