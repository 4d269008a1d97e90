"""Random combinations of settings over awkward data, and what must hold for every one of them."""
