"""This package implements one node's side of the hand-off in docs/protocol.md. It uses neither MPI nor Numba.

The modules use these words of the protocol:

- A *segment* is one POSIX shared memory object, which is a file in /dev/shm.
- A *run* is one published tensor. Its *producer* is one or more processes, the *writers*, which are numbered from 0.
  Each writer has a *control segment* that holds its state. Where the writers' states differ, that of writer 0 counts.
- A *part* is a segment with the entries of one box of the tensor. Each set of parts has a number, its *generation*.
- A *round* is one request for a model. A *consumer* *claims* the round and replies. Each claim has a number, its
  *ticket*.
- A *lease* is a lock on one byte of a control segment. The kernel drops it when its holder dies.
- To *sweep* is to remove the segments on which nobody holds a lease.

`writer.Writer` is the producer's entry point, and `reader.Reader` is the consumer's.
"""
