"""Training and evaluation runs, on Lightning."""
