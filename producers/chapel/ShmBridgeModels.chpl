/* The models that a tensor gets back. Each is a copy, which outlives the tensor. */
module ShmBridgeModels {
  use ShmBridgeCompat, ShmBridgeBasics;
  require "shim.h";

  private extern proc shim_length(p: shim_writer, mode: c_int): int;
  private extern proc shim_rank(p: shim_writer): int;
  private extern proc shim_copy_model(p: shim_writer, rows: c_ptr(real));

  extern type shim_ht;
  private extern proc shim_has_ht(p: shim_writer): c_int;
  private extern proc shim_copy_ht(p: shim_writer): shim_ht;
  private extern proc shim_is_ht(model: shim_ht): c_int;
  private extern proc shim_delete_ht(model: shim_ht);
  private extern proc shim_node_rank(model: shim_ht, first: c_int, last: c_int): int;
  private extern proc shim_copy_leaf(model: shim_ht, mode: c_int, length: int, rows: c_ptr(real));
  private extern proc shmb_ht_value(model: shim_ht, cell: c_ptr(int)): real;

  private extern proc shim_tucker_rank(p: shim_writer, mode: c_int): int;
  private extern proc shim_copy_tucker(p: shim_writer, core: c_ptr(real), rows: c_ptr(real), width: int);

  /* A Tucker model. Rows count from the tensor's base; modes, columns and the core's indices count from 0. */
  class TuckerModel {
    param order: int;
    const shape, ranks: order*int;
    const base: int;
    const coreDomain: domain(order) = domainOf(ranks);
    var core: [coreDomain] real;
    var rows: [0..<sumOf(shape), 0..<largestOf(ranks)] real;  // each factor in turn

    proc factor(mode: int) {
      const copy: [base..#shape[mode], 0..<ranks[mode]] real = rows[rowOf(mode, base)..#shape[mode], 0..<ranks[mode]];
      return copy;
    }

    /* The model's value at a cell. */
    proc this(cell: order*int): real {
      checkInside(cell, shape, base);
      var sum = 0.0, own: order*int;
      for mode in 0..<order do own[mode] = rowOf(mode, cell[mode]);
      for place in coreDomain {
        const columns = if isTuple(place) then place else (place,);
        var term = core[place];
        for mode in 0..<order do term *= rows[own[mode], columns[mode]];
        sum += term;
      }
      return sum;
    }

    proc rowOf(mode: int, i: int): int {
      var row = i - base;
      for earlier in 0..<mode do row += shape[earlier];
      return row;
    }
  }

  /* A hierarchical Tucker model, which lives on locale 0. Indices count from the tensor's base, and modes from 0. */
  class HtModel {
    param order: int;
    const shape: order*int;
    const base: int;
    const handle: shim_ht;

    proc deinit() {
      on this do shim_delete_ht(handle);
    }

    /* Of the node over the modes `first..last`, or 0 if there is none. */
    proc rank(first: int, last: int): int {
      var result: int;
      on this do result = shim_node_rank(handle, first: c_int, last: c_int);
      return result;
    }

    proc leaf(mode: int) {
      var result: [base..#shape[mode], 0..<rank(mode, mode)] real;
      on this {
        var rows: [0..<shape[mode], 0..<rank(mode, mode)] real;
        shim_copy_leaf(handle, mode: c_int, shape[mode], c_ptrTo(rows[0, 0]));
        result = rows;
      }
      return result;
    }

    /* The model's value at a cell. */
    proc this(cell: order*int): real {
      var value: real;
      checkInside(cell, shape, base);
      on this {
        var fromZero = cell;
        for mode in 0..<order do fromZero[mode] -= base;
        value = shmb_ht_value(handle, intsOf(fromZero));
      }
      return value;
    }
  }

  /* A CP model. Rows count from the tensor's base, and components from 0. */
  class Model {
    param order: int;
    const shape: order*int;
    const base, rank: int;
    var rows: [0..sumOf(shape), 0..<rank] real;  // the weights, then each factor

    proc weights() {
      const copy: [0..<rank] real = rows[0, ..];
      return copy;
    }

    proc factor(mode: int) {
      const copy: [base..#shape[mode], 0..<rank] real = rows[rowOf(mode, base)..#shape[mode], ..];
      return copy;
    }

    /* One entry of a factor; assign to it to make a guess. */
    proc entry(mode: int, i: int, r: int) ref {
      return rows[rowOf(mode, i), r];
    }

    /* The model's value at a cell. */
    proc this(cell: order*int): real {
      var sum = 0.0;
      for r in 0..<rank {
        var term = rows[0, r];
        for mode in 0..<order do term *= rows[rowOf(mode, cell[mode]), r];
        sum += term;
      }
      return sum;
    }

    proc rowOf(mode: int, i: int): int {
      var row = 1 + i - base;
      for earlier in 0..<mode do row += shape[earlier];
      return row;
    }
  }

  /* On the writer's locale, these copy its reply, or give nil if that is of another family. */
  proc copyOfCp(p: shim_writer, param order: int, base: int) {
    var model: owned Model(order)?, lengths: order*int;
    if shim_rank(p) > 0 {
      for mode in 0..<order do lengths[mode] = shim_length(p, mode: c_int);
      model = new Model(order, lengths, base, shim_rank(p));
      shim_copy_model(p, c_ptrTo(model!.rows[0, 0]));
    }
    return model;
  }

  proc copyOfTucker(p: shim_writer, shape, base: int) {
    param order = shape.size;
    var model: owned TuckerModel(order)?, ranks: order*int;
    for mode in 0..<order do ranks[mode] = shim_tucker_rank(p, mode: c_int);
    if ranks[0] > 0 {
      model = new TuckerModel(order, shape, ranks, base);
      shim_copy_tucker(p, c_ptrTo(model!.core), c_ptrTo(model!.rows[0, 0]), largestOf(ranks));
    }
    return model;
  }

  proc copyOfHt(p: shim_writer, shape, base: int) {
    var model: owned HtModel(shape.size)?;
    if shim_has_ht(p) != 0 {
      const copy = shim_copy_ht(p);
      if shim_is_ht(copy) != 0 then model = new HtModel(shape.size, shape, base, copy);
    }
    return model;
  }

  private proc checkInside(cell, shape, base: int) {
    for mode in 0..<shape.size do
      if !(base..#shape[mode]).contains(cell[mode]) then halt(describe(cell), " is outside the model");
  }

  private proc domainOf(lengths) {
    var ranges: lengths.size*range;
    for mode in 0..<lengths.size do ranges[mode] = 0..<lengths[mode];
    return {(...ranges)};
  }

  private proc largestOf(lengths): int {
    var largest = 0;
    for length in lengths do largest = max(largest, length);
    return largest;
  }
}
