"""The adapters: agreement with NumPyro's and PyMC's own samplers, efficiency, and cost."""
