"""A producer that stops at some stage and waits to be killed: holding_producer.py META writing|ready [fork]"""

import os
import sys
import time

from helpers import two_box_tensor

import shmbridge as sb

meta, stage, *extras = sys.argv[1:]
with sb.publish(two_box_tensor(), 2, meta, rank=3) as shared:
    if stage == "writing":
        shared.load(two_box_tensor())
    if extras and os.fork() == 0:
        time.sleep(1000)
    print("holding")
    time.sleep(1000)
