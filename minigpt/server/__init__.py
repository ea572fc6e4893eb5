"""`minigpt serve`: an OpenAI-compatible API and an interpretability web UI for one model. Read engine.py first."""

from minigpt.server.app import create_app
from minigpt.server.launcher import Server

__all__ = ["Server", "create_app"]
