# The stand-alone Python producer, with the mpi4py consumer.
producer: python {here}/../producers/python/producer.py {here}/data/flights-3d.tns.gz {meta}
consumer: mpiexec -n 2 python {here}/../consumers/python/consumer.py {meta}
