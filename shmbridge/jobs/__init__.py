"""The public verbs (publish, attach, decompose, reply) across procs, and the launcher."""
