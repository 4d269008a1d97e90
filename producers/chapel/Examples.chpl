/* What the example programs share. */
module Examples {
  use ShmBridge, Math;

  config const meta = "tensor.meta", rank = 16, maxIters = 20;

  /* Ask with the same guess as the C producers, so that all consumers reach the same model, and print its fit. */
  proc fitAndShow(tensor: borrowed SharedTensor(?)) throws {
    var guess = tensor.newGuess(rank);
    for mode in 0..<tensor.order do
      for (i, r) in {0..<tensor.shape[mode], 0..<rank} do
        guess.entry(mode, tensor.base + i, r) = 1 + sin(((i + 1) * (r + 1) + mode): real);
    const model = tensor.decompose(guess.borrow(), "method: als\nmax_iters: " + maxIters: string + "\ntol: 0\n");
    writef("rank %i, fit %.12dr\n", model.rank, fit(tensor, model.borrow()));
    return model;
  }

  /* One minus the relative error. */
  proc fit(tensor, model): real {
    var data, inner: real;
    coforall loc in Locales with (+ reduce data, + reduce inner) do on loc {
      const nearby = new Model(model.order, model.shape, model.base, model.rank, model.rows);
      for (cell, value) in zip(tensor.localCoords(), tensor.localValues()) {
        data += value * value;
        inner += value * nearby[cell];
      }
    }
    const weights = model.weights();
    var products: [0..<model.rank, 0..<model.rank] real;
    for (r, s) in products.domain do products[r, s] = weights[r] * weights[s];
    for mode in 0..<model.order {
      const factor = model.factor(mode);
      for (r, s) in products.domain do products[r, s] *= + reduce (factor[.., r] * factor[.., s]);
    }
    return 1 - sqrt(max(data - 2 * inner + (+ reduce products), 0.0) / data);
  }

  proc giveUp(error: borrowed Error) {
    use IO;
    try! stderr.writeln("producer: ", error.message());
    exit(1);
  }
}
