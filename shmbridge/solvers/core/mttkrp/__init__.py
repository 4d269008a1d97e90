"""The product of the tensor with all factors but one: sparse, dense or on a GPU, and its planner."""
