"""What OpenCL does differently from other GPU back ends, and Intel's matrix units."""
