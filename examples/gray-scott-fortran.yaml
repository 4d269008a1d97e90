# After `make fortran-examples`. The model is saved as gray-scott.npz.
producer: "{here}/../build/gray-scott-fortran {meta}"
consumer: shmbridge consume {meta}
