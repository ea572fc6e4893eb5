"""The limits on one HTTP request. docs/server.md lists them."""

MAX_BODY_BYTES = 2**21
MAX_SEQUENCES = 128  # prompts × n, or embedding inputs
MAX_OUTPUT_TOKENS = 4096  # per sequence
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256  # in characters
MAX_TOP_LOGPROBS = 20  # per token
MAX_LOGPROBS = 500_000  # per response, including the top log-probabilities

# The explorer truncates a longer text from the left.
MAX_EXPLORER_TOKENS = 256
MAX_ATTENTION_WEIGHTS = 2**24  # layers × heads × tokens², which lowers the token limit of a large model
MAX_LENS_TOKENS = 64
