# A dense field from C, answered with a model of each family. Needs `make examples`.
producer: '{here}/../build/c-dense-producer {meta}'
consumer: mpiexec -n 2 shmbridge consume {meta} --serve
