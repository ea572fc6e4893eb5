"""One adapter per engine. Each runs in a worker process, in a virtual environment with NumPy and that engine."""
