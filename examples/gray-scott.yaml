# After `make examples`. The model is saved as gray-scott.npz.
producer: mpiexec -n 2 {here}/../build/gray-scott {meta}
consumer: shmbridge consume {meta}
