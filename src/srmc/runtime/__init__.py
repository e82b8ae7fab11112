"""The execution environment: compilation, threads, devices, processes, memory and atomic writes."""
