"""`pytest -p emulator.everywhere -k cupy` runs every test that uses the `backend` fixture on an emulated GPU."""

import emulator


def pytest_configure(config):
    machine = emulator.install_emulator()
    machine.__enter__()
    config.add_cleanup(lambda: machine.__exit__(None, None, None))
