# The stand-alone Python producer, with GenTen. Needs `pip install pygenten`.
producer: python {here}/../producers/python/producer.py {here}/data/flights-3d.tns.gz {meta}
  --parts 1 --index-type uint64 --interleaved
consumer: python {here}/../consumers/genten/consumer.py {meta}
