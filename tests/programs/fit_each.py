"""A consumer that serves every round, so that one launch can answer many questions."""

import sys

import shmbridge as sb

with sb.attach(sys.argv[1]) as x:
    while True:
        try:
            model = sb.decompose(x)
        except sb.InputError as error:
            x.fail(error)
        else:
            model.report["held"] = x.team.gather_all([part.nnz for part in x.parts])
            model.report["threads"] = x.team.gather_all(model.report["settings"]["threads"])
            model.report["copies_agree"] = len(set(x.team.gather_all(x.broadcast(model).factors[0].tobytes()))) == 1
            model.report["corners"] = x.team.gather_all([x[(index,) * len(x.shape)] for index in (0, -1)])
            model.report["names"] = x.team.gather_all(x.labels.names)
            x.reply(model)
        if not x.next_round():
            break
