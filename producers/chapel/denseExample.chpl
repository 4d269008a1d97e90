/* Publish a dense Block-distributed array, and ask for a model of each family. */
use ShmBridge, ShmBridgeCompat, Examples, Math;

const space = blockDomain({1..30, 1..12, 1..20});
var field: [space] real;
forall (i, j, k) in space with (ref field) do field[i, j, k] = 1.0 / (i + 2 * j + 3 * k - 5);

proc relativeError(model): real {
  var data, residual: real;
  for cell in space {
    data += field[cell] ** 2;
    residual += (field[cell] - model[cell]) ** 2;
  }
  return sqrt(residual / data);
}

try {
  const tensor = publishDense(meta, field);
  const cp = tensor.decompose(3, "max_iters: 20\ntol: 0\n");
  writef("cp: error %.12er\n", relativeError(cp.borrow()));
  const ht = tensor.tucker("tol: 1e-8\n");
  writef("ht: error %.12er\n", relativeError(ht.borrow()));
  writeln("ranks ", ht.leaf(0).shape[1], " and ", ht.rank(0, 1), ", cell ", tensor[(30, 1, 2)]);
  const tucker = tensor.decomposeTucker("rank: [4, 2, 3]\n");
  writef("tucker: error %.12er\n", relativeError(tucker.borrow()));
  writeln("core ", tucker.core.shape, ", factor ", tucker.factor(1).shape);
} catch error {
  giveUp(error.borrow());
}
