"""The CPU's convolution algorithms, and the choice among them and PyTorch's."""
