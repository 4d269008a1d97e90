"""These modules are the consumer's side of a hand-off: attach to a tensor, supervise its fit, and reply."""
