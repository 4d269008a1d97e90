"""Plain data: sparse tensors, boxes, partitions and models."""
