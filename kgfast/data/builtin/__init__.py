"""Data sets that are available by name: the demo graph, and public benchmarks."""
