# The C producer, with GenTen. Needs `make examples` and `pip install pygenten`.
producer: '{here}/../build/c-producer {here}/../build/flights-3d.tns {meta}'
consumer: python {here}/../consumers/genten/consumer.py {meta}
