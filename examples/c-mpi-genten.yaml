# The C producer under MPI, with GenTen, which takes one part only. Needs `make examples` and `pip install pygenten`.
producer: mpiexec -n 1 {here}/../build/c-mpi-producer {here}/../build/flights-3d.tns {meta}
consumer: python {here}/../consumers/genten/consumer.py {meta}
