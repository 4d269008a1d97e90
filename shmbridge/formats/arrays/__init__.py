"""Binary files of arrays."""
