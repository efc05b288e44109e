"""What convolution adds to a contraction's stages: windows that slide over an image."""
