"""Chapter 18: loss against model size, and compression rates."""

LESSON_FIGURES = {"scaling": ["size", "compression"]}
