# The stand-alone Python producer, with the C++ consumer. Needs `make examples`.
producer: python {here}/../producers/python/producer.py {here}/data/flights-3d.tns.gz {meta}
consumer: mpiexec -n 2 {here}/../build/cpp-consumer {meta}
