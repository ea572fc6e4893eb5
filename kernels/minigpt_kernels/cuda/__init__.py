"""GPU kernels: CUDA C++ in the .cu files, and their launchers in the .py files. docs/gpu.md describes the layout."""
