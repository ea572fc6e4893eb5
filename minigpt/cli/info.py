"""`minigpt info`: list the available backends and their hardware."""

import platform
from typing import Any

from minigpt.cli.options import JsonOption, ThreadsOption
from minigpt.cli.output import create_console, create_table, print_json
from minigpt.errors import MiniGPTError


def run_command(as_json: JsonOption = False, threads: ThreadsOption = None) -> None:
    """List the available backends and their hardware."""
    from importlib.metadata import PackageNotFoundError, version

    from minigpt.backend import BACKEND_NAMES, get_backend
    from minigpt.validation import validate_integer

    if threads is not None:
        validate_integer("threads", threads, minimum=1)
    backends: dict[str, dict[str, Any]] = {}
    for name in BACKEND_NAMES:
        try:
            ops = get_backend(name)
        except MiniGPTError as error:
            backends[name] = {"available": False, "reason": str(error)}
            continue
        if threads is not None:
            ops.set_threads(threads)
        backends[name] = {"available": True, **ops.describe(), "precisions": list(ops.precisions)}
    try:
        minigpt_version = version("minigpt")
    except PackageNotFoundError:
        minigpt_version = "(not installed)"
    system = f"{platform.system()} {platform.machine()}"
    summary = {
        "version": minigpt_version,
        "python": platform.python_version(),
        "system": system,
        "auto": get_backend().name,
    }
    if as_json:
        print_json(summary | {"backends": backends})
        return

    print(
        f"minigpt {minigpt_version}, Python {summary['python']}, {system}; --backend auto selects {summary['auto']}\n"
    )
    listing = create_table("backend", "", "")
    listing.show_header = False
    listing.columns[0].style = "bold"
    for name, details in backends.items():
        if not details.pop("available"):
            details = {"unavailable": details["reason"]}
        for row_index, (key, value) in enumerate(item for item in details.items() if item[1] is not None):
            listing.add_row("" if row_index else name, key, ", ".join(value) if isinstance(value, list) else str(value))
    create_console().print(listing)
