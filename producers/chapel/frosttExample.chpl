/* Read a FROSTT file into shared memory, in one balanced box per locale, and ask for a model. */
use ShmBridge, Examples;

config const path = "build/flights-3d.tns";
config param order = 3;

try {
  const tensor = readFrostt(meta, path, order);
  fitAndShow(tensor.borrow());
} catch error {
  giveUp(error.borrow());
}
