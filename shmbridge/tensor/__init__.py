"""Plain data: tensors, labels, boxes, partitions and models."""
