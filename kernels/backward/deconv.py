"""The gradients of deconvolution are declared with those of convolution."""

from tilewright.kernels.backward.conv import declare, reference

__all__ = ["declare", "reference"]
