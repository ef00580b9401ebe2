"""Whether the draws can be trusted."""
