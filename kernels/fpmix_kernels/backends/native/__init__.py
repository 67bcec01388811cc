"""The C libraries for the CPU and for CUDA."""
