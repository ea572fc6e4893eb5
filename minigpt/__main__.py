"""The entry point of `python -m minigpt`, which runs the CLI."""

from minigpt.cli import main

main()
