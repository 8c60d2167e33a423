"""Train SSD object detectors on fused C++/CUDA kernels."""

__version__ = "0.1.0"
