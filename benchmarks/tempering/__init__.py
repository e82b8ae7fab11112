"""Mode weights and evidence: accuracy against exact values, and speed against baseline libraries."""
