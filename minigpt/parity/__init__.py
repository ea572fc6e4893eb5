"""The parity checker: compare the results of any backend with those of the NumPy reference.

table.py lists the cases and the tolerance of each operation, invocations/ builds each call, and checker.py compares the
results. The package depends only on NumPy and receives both backends as arguments, so backend selection can use it.
`minigpt.testing` is its public interface.
"""
