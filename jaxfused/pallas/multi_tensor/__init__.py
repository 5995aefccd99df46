"""The multi-tensor kernel: one elementwise program, with reductions, over many leaves."""
