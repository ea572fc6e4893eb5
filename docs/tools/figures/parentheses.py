"""Chapter 15: figures of the balanced-parentheses grammar."""

LESSON_FIGURES = {"parentheses": ["illegal"]}
