# The C producer on two MPI procs, with the C++ consumer. Needs `make examples`.
producer: mpiexec -n 2 {here}/../build/c-mpi-producer {here}/../build/flights-3d.tns {meta}
consumer: mpiexec -n 2 {here}/../build/cpp-consumer {meta}
