"""In a small, private /dev/shm: leave one more page free each time, until a whole hand-off fits."""

import os
from pathlib import Path

from helpers import random_model, two_box_tensor

import shmbridge as sb

assert "shmbridge-test /dev/shm" in Path("/proc/self/mounts").read_text()
x, space = two_box_tensor(), os.statvfs("/dev/shm")
for free_pages in range(space.f_blocks):
    Path("/dev/shm/filler").write_bytes(bytes((space.f_blocks - free_pages) * space.f_frsize))
    try:
        with sb.publish(x, 2, init=random_model(x.shape, 30)) as shared:
            with sb.attach(shared.meta) as attached:
                attached.reply(random_model(x.shape, 40))
            shared.wait()
        break
    except sb.ShmBridgeError as error:
        print(error)
    assert os.listdir("/dev/shm") == ["filler"]
print("done")
