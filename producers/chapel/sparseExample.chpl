/* Publish a Block-distributed sparse array in one call, then read and update elements between decompositions. */
use ShmBridge, ShmBridgeCompat, Examples;

config const n = 30, rounds = 1;

const space = blockDomain({1..n, 1..n, 1..n});
var stored: sparse subdomain(space);
for (i, j) in {1..n, 1..n} do stored += (i, j, 1 + (i * j) % n);
var A: [stored] real;
forall (i, j, k) in stored with (ref A) do A[i, j, k] = i + 0.5 * j;

try {
  const tensor = publish(meta, A);
  const last = (n, n, 1);
  for 1..rounds {
    writeln("stored ", tensor[last], ", not stored ", tensor[(n, n, n)]);
    fitAndShow(tensor.borrow());
    tensor.update(last, 2 * tensor[last]);
  }
} catch error {
  giveUp(error.borrow());
}
