"""This package holds the public verbs, such as publish, attach and decompose, and the launcher of consumers."""
