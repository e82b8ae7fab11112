"""A user's function as a jaxpr, and the analyses that read one."""
