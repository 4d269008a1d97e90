"""A consumer that fits each round with the settings that the property test left in a file."""

import pickle
import sys
from pathlib import Path

import shmbridge as sb

with sb.attach(sys.argv[1]) as x:
    while True:
        settings = pickle.loads(Path("settings.pickle").read_bytes())
        try:
            x.reply(sb.decompose(x, **settings))
        except sb.InputError as error:
            x.fail(error)
        if not x.next_round():
            break
