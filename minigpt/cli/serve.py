"""`minigpt serve`: start the HTTP server with the OpenAI-compatible API and the web UI."""

from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli.options import BackendOption, ModelOption, PrecisionOption, ThreadsOption, load_model, log
from minigpt.defaults import DEFAULT_MODEL


def run_command(
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 selects a free one.")] = 8000,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The address to bind. 0.0.0.0 accepts remote clients, with no authentication."
        ),
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also allow this Host header; may be repeated.")
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=4096,
            help="Maximum running sequences; 16, or fewer if their KV cache exceeds 2 GiB.",
        ),
    ] = None,
    queue: Annotated[int, typer.Option(metavar="N", min=0, help="Maximum sequences waiting for a slot.")] = 256,
    speculative: Annotated[
        bool, typer.Option("--speculative", help="Use speculative decoding, with a 4-bit draft model.")
    ] = False,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Serve a model through an OpenAI-compatible API and an interpretability web UI."""
    from ipaddress import ip_address

    from minigpt.server import Server, create_app
    from minigpt_weights.sources import HUB_PREFIX

    with Server(host, port) as server:
        loaded_model = load_model(model, backend, precision, threads, speculative)
        name = Path(model).resolve().name if Path(model).is_dir() else model  # do not expose the path to clients
        app = create_app(loaded_model, name.removeprefix(HUB_PREFIX), slots, queue, hosts=[host, *(allow_host or [])])
        if not ip_address(server.address).is_loopback:
            log.warning(
                "--host %s is not a loopback address, and there is no authentication: any client can use the model",
                host,
            )
        print(f"explorer:   {server.url}/\nOpenAI API: {server.url}/v1", flush=True)
        log.info("Ctrl-C stops the server")
        server.run(app)
