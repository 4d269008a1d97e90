"""HOOI on nonzeros in place."""
