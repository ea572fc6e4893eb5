"""Fast implementations of the operations in `minigpt.ops`. Of minigpt they import only `ops` and `errors`."""
