"""The only code that forms kernel values in bulk. Solvers see it through `KernelMatrix`."""
