"""Tables, whose columns become the modes of a tensor."""
