"""OpenCL devices, and Intel's Xe GPUs among them."""
