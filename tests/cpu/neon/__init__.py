"""Runs the CPU kernels as they are built for Apple silicon, under qemu."""
