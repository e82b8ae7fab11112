"""What a run stores: the record of each step, the buffers that hold them, and the findings of its checks."""
