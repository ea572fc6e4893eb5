"""Chapters 22 and 23: figures that the `rlhf` lesson generates."""

LESSON_FIGURES = {"rlhf": ["ppo", "tool"]}
