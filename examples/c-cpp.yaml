# The C producer, with the C++ consumer. Needs `make examples`.
producer: '{here}/../build/c-producer {here}/../build/flights-3d.tns {meta}'
consumer: mpiexec -n 2 {here}/../build/cpp-consumer {meta}
