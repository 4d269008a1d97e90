# The C producer, with the mpi4py consumer. Needs `make examples`.
producer: '{here}/../build/c-producer {here}/../build/flights-3d.tns {meta}'
consumer: mpiexec -n 2 python {here}/../consumers/python/consumer.py {meta}
