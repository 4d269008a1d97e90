# The Chapel producer, with the mpi4py consumer. Needs `make chapel-examples`.
producer: '{here}/../build/chapel-frostt -nl 1 --path={here}/../build/flights-3d.tns --meta={meta}'
consumer: mpiexec -n 2 python {here}/../consumers/python/consumer.py {meta}
