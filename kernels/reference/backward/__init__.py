"""The references of backward propagation."""
