import pytest

import emulator
import minigpt


def _install_emulator():
    if skip_reason := emulator.get_skip_reason():
        pytest.skip(skip_reason)
    return emulator.install_emulator()


@pytest.fixture(scope="module", params=["emulated", "device"])
def gpu(request):
    """Provide the cupy backend, parametrised over the emulator and a physical GPU if available."""
    if request.param == "emulated":
        with _install_emulator():
            yield minigpt.get_backend("cupy")
        return
    try:
        ops = minigpt.get_backend("cupy")
    except minigpt.MiniGPTError as reason:
        pytest.skip(str(reason))
    yield ops


@pytest.fixture
def machine():
    """Provide a new emulated machine with no backend initialised."""
    with _install_emulator() as emulated_machine:
        yield emulated_machine
