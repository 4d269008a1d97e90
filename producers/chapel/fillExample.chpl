/* Compute a tensor straight into shared memory, with no copy: a band around the diagonal, in slabs of rows. */
use ShmBridge, Examples;

config const n = 40;
const width = 3, depth = 5;

var boxes: [LocaleSpace] 3*range, counts: [LocaleSpace] int;
for id in LocaleSpace {
  const rows = (1 + n * id / numLocales)..(n * (id + 1) / numLocales);
  boxes[id] = (rows, 1..<(n + width), 1..depth);
  counts[id] = rows.size * width * depth;
}

try {
  const tensor = allocate(meta, (n, n + width - 1, depth), boxes, counts, sorted=true);
  const view = tensor.borrow();
  coforall loc in Locales do on loc {
    var coords = view.localCoords(), values = view.localValues();
    const firstRow = boxes[here.id][0].low;
    forall e in coords.domain with (ref coords, ref values) {
      const i = firstRow + e / (width * depth), j = i + e / depth % width, k = 1 + e % depth;
      coords[e] = (i, j, k);
      values[e] = i + j * k;
    }
  }
  fitAndShow(view);
} catch error {
  giveUp(error.borrow());
}
