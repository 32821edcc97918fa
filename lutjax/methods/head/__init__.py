"""Head pruning: computes exactly only the outputs of a large layer that may be the largest."""
