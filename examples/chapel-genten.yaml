# The Chapel producer, with GenTen. Needs `make chapel-examples` and `pip install pygenten`.
producer: '{here}/../build/chapel-frostt -nl 1 --path={here}/../build/flights-3d.tns --meta={meta}'
consumer: python {here}/../consumers/genten/consumer.py {meta}
