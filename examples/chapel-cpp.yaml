# The Chapel producer, with the C++ consumer. Needs `make examples` and `make chapel-examples`.
producer: '{here}/../build/chapel-frostt -nl 1 --path={here}/../build/flights-3d.tns --meta={meta}'
consumer: mpiexec -n 2 {here}/../build/cpp-consumer {meta}
