"""The experiments of "Score-Repellent Monte Carlo" (arXiv:2604.22948), each with its controls. See docs/paper.md."""
