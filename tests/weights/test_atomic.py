import itertools
import os
import subprocess
import sys

import pytest

from minigpt_weights.atomic import JOURNAL, read_files, recover_directory, replace_file, replace_files

OLD = {"a": "old", "b": "old", "state-1": "old", "best/a": "old", "best/state-1": "old", "notes": "user"}
NEW = {"a": "new", "b": "new", "state-2": "new", "best/a": "new", "notes": "user"}
PATTERNS = ("a", "b", "state-*")
posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")


def write_tree(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def read_tree(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def read_version(directory):
    return {path.name: path.read_text() for pattern in PATTERNS for path in directory.glob(pattern)}


def commit_new_version(directory):
    with replace_files(directory, ["state-*"]) as staging:
        write_tree(staging, {name: text for name, text in NEW.items() if name != "notes"})


def raise_link_error(source, target):
    raise OSError(95, "Operation not supported")


def test_replace_file_commits_only_on_success(tmp_path):
    write_tree(tmp_path, {"a": "old"})
    with pytest.raises(ZeroDivisionError), replace_file(tmp_path / "a") as temporary:
        temporary.write_text("new")
        raise ZeroDivisionError
    assert read_tree(tmp_path) == {"a": "old"}
    with replace_file(tmp_path / "a") as temporary:
        temporary.write_text("new")
    assert read_tree(tmp_path) == {"a": "new"}


@posix_only
@pytest.mark.parametrize(("private", "expected_mode"), [(True, 0o600), (False, 0o664)])
def test_replace_file_sets_mode(tmp_path, private, expected_mode):
    (tmp_path / "a").touch()
    (tmp_path / "a").chmod(0o664)
    with replace_file(tmp_path / "a", private) as temporary:
        assert not private or temporary.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "a").stat().st_mode & 0o777 == expected_mode


def test_replace_file_deletes_only_stale_temporary_files(tmp_path):
    script = (
        "import os, pathlib; from minigpt_weights.atomic import replace_file\n"
        f"with replace_file(pathlib.Path({str(tmp_path / 'dead')!r})): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert set(read_tree(tmp_path)) == {".dead.minigpt-lock", ".dead.minigpt-staging"}
    with replace_file(tmp_path / "live") as temporary:
        temporary.write_text("live")
        with replace_file(tmp_path / "other"):
            pass
    assert read_tree(tmp_path) == {"live": "live", "other": ""}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_commit_replaces_and_deletes_only_its_own_files(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_link_error)
    write_tree(tmp_path, OLD)
    commit_new_version(tmp_path)
    assert read_tree(tmp_path) == NEW
    assert not list(tmp_path.rglob(".*"))


def test_commit_of_a_file_over_a_directory_is_rejected(tmp_path):
    write_tree(tmp_path, {"a": "old", "b/notes": "user"})
    with pytest.raises(OSError, match="b exists and is not a file"):
        commit_new_version(tmp_path)
    assert read_tree(tmp_path) == {"a": "old", "b/notes": "user"}


def test_unapplied_journal_is_read_without_writes_and_then_recovered(tmp_path, monkeypatch):
    write_tree(tmp_path, OLD)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", lambda source, target: sys.exit())
        with pytest.raises(SystemExit):
            commit_new_version(tmp_path)
    assert (tmp_path / JOURNAL).is_dir()
    before = read_tree(tmp_path)
    assert read_files(tmp_path, PATTERNS, read_version) == {"a": "new", "b": "new", "state-2": "new"}
    assert read_tree(tmp_path) == before
    recover_directory(tmp_path)
    assert read_tree(tmp_path) == NEW


def test_reader_finishes_when_a_commit_overlaps_every_read(tmp_path):
    write_tree(tmp_path, OLD)
    sources = []

    def read_racing_files(source):
        sources.append(source)
        first = (source / "a").read_text()
        with replace_files(tmp_path) as staging:
            write_tree(staging, dict.fromkeys("ab", str(len(sources))))
        return first, (source / "b").read_text()

    assert read_files(tmp_path, PATTERNS, read_racing_files) == ("1", "1")
    assert len(sources) == 2
    assert not sources[1].exists()


# Commits NEW to argv[1], and exits with no cleanup before its link, rename or removal number argv[2].
CRASHING_COMMIT = f"""
import os, runpy, sys, pathlib
commit_new_version, calls = runpy.run_path({__file__!r})["commit_new_version"], iter(range(int(sys.argv[2])))
events = ("os.link", "os.rename", "os.remove")
sys.addaudithook(lambda event, arguments: event in events and next(calls, None) is None and os._exit(9))
commit_new_version(pathlib.Path(sys.argv[1]))
"""


def test_crash_at_any_step_leaves_directory_tree_consistent(tmp_path):
    for call_count in itertools.count():
        (directory := tmp_path / str(call_count)).mkdir()
        write_tree(directory, OLD)
        exit_code = subprocess.run([sys.executable, "-c", CRASHING_COMMIT, directory, str(call_count)]).returncode
        if exit_code == 0:
            break
        assert exit_code == 9
        version, best = (read_files(path, PATTERNS, read_version) for path in (directory, directory / "best"))
        assert version in (dict.fromkeys(["a", "b", "state-1"], "old"), dict.fromkeys(["a", "b", "state-2"], "new"))
        assert best in ({"a": "old", "state-1": "old"}, {"a": "new"})
        recover_directory(directory)
        assert read_tree(directory) == (NEW if version["a"] == "new" else OLD)
    assert call_count > len(NEW)
