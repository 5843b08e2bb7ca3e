"""The parts of tools/benchmark.py. Every measurement runs in a process of its own."""
