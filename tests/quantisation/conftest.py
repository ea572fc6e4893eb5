import pytest

from minigpt import precision
from minigpt.quantisation import disk_cache
from minigpt.quantisation import model as quantisation_model


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Return an empty cache directory. Setting MINIGPT_CACHE for the entire test would relocate the kernel cache."""
    get_cache_directory = disk_cache.get_cache_directory

    def get_test_directory(name):
        with monkeypatch.context() as patch:
            patch.setenv("MINIGPT_CACHE", str(tmp_path))
            return get_cache_directory(name)

    monkeypatch.setattr(disk_cache, "get_cache_directory", get_test_directory)
    return tmp_path / "quantised"


@pytest.fixture
def short_calibration(monkeypatch):
    """Reduce `calibration_token_count` to 1024, which is faster than the default and no more accurate."""
    for name, config in precision.PRECISIONS.items():
        if config.quantisation:
            quantisation = config.quantisation._replace(calibration_token_count=1024)
            monkeypatch.setitem(precision.PRECISIONS, name, config._replace(quantisation=quantisation))


@pytest.fixture
def calibration_calls(cache_directory, monkeypatch):
    """Return a list that records the config of each calibration call, starting from an empty cache."""
    configs, calibrate_model = [], quantisation_model.calibrate_model
    monkeypatch.setattr(
        quantisation_model,
        "calibrate_model",
        lambda *arguments: configs.append(arguments[-1]) or calibrate_model(*arguments),
    )
    return configs
