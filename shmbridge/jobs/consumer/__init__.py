"""The consumer's verbs: attach to a tensor, supervise its fit, and reply."""
