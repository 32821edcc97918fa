"""Zero skipping: sampled outputs predict which neighbours a ReLU would zero."""
