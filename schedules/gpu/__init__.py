"""The portable GPU schedules, which CUDA and OpenCL share."""
