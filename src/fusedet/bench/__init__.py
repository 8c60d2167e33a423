"""Benchmarks of the fused path against the reference."""
