"""The declarations of backward propagation."""
