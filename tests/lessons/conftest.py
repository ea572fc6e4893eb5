from pathlib import Path

import pytest

from minigpt.lessons import run_lesson


@pytest.fixture(scope="session")
def lesson(tmp_path_factory):
    """Return a function that runs a lesson in quick mode, cached per session. Options are the fields of `Lesson`.

    For a lesson that uses GPT-2, mark the test `weights` and pass model=gpt2, the fixture.
    """
    findings_cache = {}

    def run_cached_lesson(name, **options):
        key = repr((name, options))
        if key not in findings_cache:
            options = {"out": tmp_path_factory.mktemp(name), "quick": True} | options
            findings_cache[key] = run_lesson(name, **options)
            assert list(Path(options["out"]).glob(f"{name}-*.png")), "the lesson saved no figure"
        return findings_cache[key]

    return run_cached_lesson
