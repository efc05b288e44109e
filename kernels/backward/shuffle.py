"""The gradient of a shuffle is the shuffle that undoes it."""

from tilewright.kernels.backward.layer import mirrored

declare = mirrored
