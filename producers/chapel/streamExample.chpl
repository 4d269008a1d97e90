/* Stream a field that decays step by step. Each step is computed from the one before, in arrays with ghost cells. */
use ShmBridge, Examples, Math;

config const n = 12, steps = 20, buffers = 2, decay = 0.9;

try {
  const boxes = [id in LocaleSpace] (id * n / numLocales + 1..(id + 1) * n / numLocales, 1..n);
  const tensor = allocateDense(meta, (n, n), boxes, ghosts=1, buffers=buffers);
  const view = tensor.borrow();
  for step in 1..steps {
    coforall id in LocaleSpace do on Locales[id] {
      var now = view.localValues(), before = view.localPrevious();
      const (rows, columns) = boxes[id];
      for i in rows do for j in columns {
        const at = (i - rows.low + 1) * (n + 2) + j;
        now[at] = if step == 1 then (i * j): real else decay * before[at];
      }
    }
    tensor.push("rank: 1\nsave: decay.npz\n");
  }
  const model = tensor.wait(), newest = tensor.latest();
  writef("%i steps, last cell %.4dr\n", newest!.shape[0], model[(steps, n, n)]);
} catch error {
  giveUp(error.borrow());
}
