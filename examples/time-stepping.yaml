# One consumer serves every time step, and starts each fit from the last model.
producer: python {here}/time_stepping.py {meta}
consumer: mpiexec -n 2 shmbridge consume {meta} --serve --warm-start
