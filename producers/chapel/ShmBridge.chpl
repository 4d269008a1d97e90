/* Put a tensor into shared memory, one part per locale, and get models back. See docs/chapel.md. */
module ShmBridge {
  use ShmBridgeCompat, ShmBridgeBasics;
  public use ShmBridgeModels;
  require "shim.h";

  private extern proc shim_new(): shim_writer;
  private extern proc shim_delete(p: shim_writer);
  private extern proc shim_error(p: shim_writer): CText;
  private extern proc shim_run(p: shim_writer): CText;
  private extern proc shim_describe(p: shim_writer): CText;
  private extern proc shim_open(p: shim_writer, run: CText, writer: c_int): c_int;
  private extern proc shim_allocate(p: shim_writer, order: c_int, shape: c_ptr(int), base: int, sorted: c_int,
                                    starts: c_ptr(int), stops: c_ptr(int), nnz: int): c_int;
  private extern proc shim_allocate_dense(p: shim_writer, order: c_int, shape: c_ptr(int), base: int,
                                          columnMajor: c_int, starts: c_ptr(int), stops: c_ptr(int),
                                          ghosts: c_ptr(int)): c_int;
  private extern proc shim_set_buffers(p: shim_writer, count: c_int, skips: c_int): c_int;
  private extern proc shim_resize(p: shim_writer, shape: c_ptr(int), nnz: int): c_int;
  private extern proc shim_read(p: shim_writer, path: CText, order: c_int, slab: c_int, slabs: c_int,
                                shape: c_ptr(int)): c_int;
  private extern proc shim_nnz(p: shim_writer): int;
  private extern proc shim_base(p: shim_writer): int;
  private extern proc shim_start(p: shim_writer, mode: c_int): int;
  private extern proc shim_stop(p: shim_writer, mode: c_int): int;
  private extern proc shim_coords(p: shim_writer): c_ptr(int);
  private extern proc shim_values(p: shim_writer): c_ptr(real);
  private extern proc shim_stored(p: shim_writer): int;
  private extern proc shim_padded(p: shim_writer): c_ptr(real);
  private extern proc shim_previous_stored(p: shim_writer): int;
  private extern proc shim_previous(p: shim_writer): c_ptr(real);
  private extern proc shim_find(p: shim_writer, coordinate: c_ptr(int)): int;
  private extern proc shim_publish(p: shim_writer, path: CText, writers: c_int, descriptions: CText): c_int;
  private extern proc shim_ask(p: shim_writer, request: CText, rank: int, shape: c_ptr(int), rows: c_ptr(real)): c_int;
  private extern proc shmb_wait(p: shim_writer, timeout: real): c_int;
  private extern proc shmb_begin_stream(p: shim_writer, request: CText): c_int;
  private extern proc shim_await_room(p: shim_writer, name: CText, timeout: real, ref hasRoom: c_int): c_int;
  private extern proc shim_say_refusals(p: shim_writer): c_int;
  private extern proc shim_hand_over(p: shim_writer, name: CText, isHanded: c_int);
  private extern proc shmb_latest(p: shim_writer): c_int;

  /* One locale's handle, which lives on that locale. */
  class Writer {
    const handle = shim_new();

    proc deinit() {
      on this do shim_delete(handle);
    }

    proc problem(status: c_int): string {
      return if status == 0 then "" else fromC(shim_error(handle));
    }
  }

  /* Made by `allocate`, `allocateDense`, `readFrostt` or `publish`. Its segments and metadata file go when it does. */
  class SharedTensor {
    param order: int;
    const meta: string;
    var shape: order*int;
    var base: int;
    var buffers = 1;
    var hasMetadata, isStreaming: bool;
    var isHanded: bool;  // the only buffer, whose push was cut short
    var boxes: [LocaleSpace] order*range;
    var writers: [LocaleSpace] owned Writer?;

    /* This locale's sparse coordinates, in shared memory. Keep the result in an untyped `var`, or it is copied. */
    proc localCoords() {
      return makeArrayFromPtr(shim_coords(handle()): CVoidPtr: c_ptr(order*int), shim_nnz(handle()): uint);
    }

    /* This locale's values and any ghosts, likewise. With several buffers, they move at each push or `ask`. */
    proc localValues() {
      return makeArrayFromPtr(shim_padded(handle()), shim_stored(handle()): uint);
    }

    /* What `localValues` was before the last push or `ask`. Only its ghosts may be written to. */
    proc localPrevious() {
      return makeArrayFromPtr(shim_previous(handle()), shim_previous_stored(handle()): uint);
    }

    /* The value at any cell, from any locale; 0 if it is not stored. */
    proc this(cell: order*int): real {
      var value = 0.0;
      for id in holderOf(cell) do on Locales[id] {
        const position = find(cell);
        if position >= 0 then value = shim_values(handle())[position];
      }
      return value;
    }

    /* Change a stored entry, from any locale. */
    proc update(cell: order*int, value: real) throws {
      var stored = false;
      for id in holderOf(cell) do on Locales[id] {
        const position = find(cell), values = shim_values(handle());
        stored = position >= 0;
        if stored then values[position] = value;
      }
      if !stored then throw new Error("only a stored entry can be updated, and none is at " + describe(cell));
    }

    /* A model of this tensor's shape with weights of 1, to fill in and pass as a guess. */
    proc newGuess(rank: int) {
      var guess = new Model(order, shape, base, rank);
      guess.rows[0, ..] = 1;
      return guess;
    }

    /* Ask for a model and wait for it. `settings` are lines such as "loss: poisson\n". */
    proc decompose(rank: int, settings = "", timeout = 600.0) throws {
      var noGuess: [0..0, 0..0] real;
      return exchange("rank: " + rank: string + "\n" + settings, noGuess, 0, timeout);
    }

    proc decompose(guess: borrowed Model(order), settings = "", timeout = 600.0) throws {
      if guess.shape != shape then throw new Error("the guess does not have the tensor's shape");
      return exchange("rank: " + guess.rank: string + "\n" + settings, guess.rows, guess.rank, timeout);
    }

    /* Ask for a Tucker model, with `settings` such as "rank: [8, 4, 4]\n" or "tol: 1e-6\n". */
    proc decomposeTucker(settings: string, timeout = 600.0) throws {
      var noGuess: [0..0, 0..0] real, model: owned TuckerModel(order)?;
      offer("method: tucker\n" + settings, noGuess, 0);
      waitFor(timeout);
      on Locales[0] do model = copyOfTucker(handle(), shape, base);
      if model == nil then throw new Error("the reply is no Tucker model");
      return model: owned TuckerModel(order);
    }

    /* Ask for a hierarchical Tucker model of a dense tensor, with `settings` such as "tol: 1e-6\n" or "rank: 8\n". */
    proc tucker(settings: string, timeout = 600.0) throws {
      var noGuess: [0..0, 0..0] real, model: owned HtModel(order)?;
      offer("method: ht\n" + settings, noGuess, 0);
      waitFor(timeout);
      on Locales[0] do model = copyOfHt(handle(), shape, base);
      if model == nil then throw new Error("the reply is no hierarchical Tucker model, or memory ran out");
      return model: owned HtModel(order);
    }

    /* Start a round without waiting for it. With several buffers, the next values can be filled in meanwhile. */
    proc ask(settings: string) throws {
      var noGuess: [0..0, 0..0] real;
      offer(settings, noGuess, 0);
    }

    /* The CP model that `ask` asked for. */
    proc reply(timeout = 600.0) throws {
      waitFor(timeout);
      var model = copyOfModel(order);
      if model == nil then throw new Error("the reply is no CP model; ask for others with decomposeTucker or tucker");
      return model: owned Model(order);
    }

    /* Hand the values over as the next step of a stream, whose `settings` the first push gives. False if it was skipped.
       It throws, once, if the consumer has left out earlier steps. After any error, the step is still there to be
       pushed again. */
    proc push(settings = "", name = "", timeout = 600.0): bool throws {
      if !isStreaming then beginStream(settings);
      const hasRoom = awaitRoom(name, timeout);
      if !isHanded then checkRefusals();
      if !isHanded then coforall id in LocaleSpace do on Locales[id] {
        const text = name;
        shim_hand_over(handle(), text.c_str(), hasRoom: c_int);
      }
      isHanded = buffers == 1;
      if isHanded then awaitRoom(name, timeout);
      isHanded = false;
      return hasRoom;
    }

    /* Give the next step of a sparse stream these counts of entries, which are all to be filled. */
    proc resize(counts: [] int) throws {
      checkPushed();
      if counts.size != numLocales then throw new Error("expected one count for each locale");
      const ownCounts: [LocaleSpace] int = counts;
      var problems: [LocaleSpace] string;
      coforall id in LocaleSpace with (ref problems) do on Locales[id] {
        var lengths = shape;
        problems[id] = problem(shim_resize(handle(), intsOf(lengths), ownCounts[id]));
      }
      hasMetadata = isStreaming;
      check(problems);
    }

    /* The model of all steps so far. The step is its mode 0. */
    proc wait(timeout = 600.0) throws {
      if !isStreaming then throw new Error("no step has been pushed");
      checkPushed();
      waitFor(timeout);
      return copyOfModel(order + 1): owned Model(order + 1);
    }

    /* The stream's newest model, without waiting; nil while there is none. */
    proc latest() throws {
      var problems: [0..0] string, model: owned Model(order + 1)?;
      on Locales[0] do problems[0] = problem(shmb_latest(handle()));
      check(problems);
      if isStreaming then model = copyOfModel(order + 1);
      return model;
    }

    /* The rest is private. */

    proc exchange(request: string, const ref guess: [] real, guessRank: int, timeout: real) throws {
      offer(request, guess, guessRank);
      return reply(timeout);
    }

    proc copyOfModel(param modes: int) {
      var model: owned Model(modes)?;
      on Locales[0] do model = copyOfCp(handle(), modes, base);
      return model;
    }

    proc offer(request: string, const ref guess: [] real, guessRank: int) throws {
      if !hasMetadata then writeMetadata();
      var problems: [LocaleSpace] string;
      coforall id in 1..<numLocales with (ref problems) do on Locales[id] {  // READY is raised on locale 0 last
        const text = request;
        var lengths = shape, unused = 0.0;
        problems[id] = problem(shim_ask(handle(), text.c_str(), 0, intsOf(lengths), c_ptrTo(unused)));
      }
      check(problems);
      on Locales[0] {
        const text = request;
        var lengths = shape, rows = guess;
        problems[0] = problem(shim_ask(handle(), text.c_str(), guessRank, intsOf(lengths),
                                       c_ptrTo(rows[0, 0])));
      }
      check(problems);
    }

    proc waitFor(timeout: real) throws {
      var problems: [0..0] string;
      on Locales[0] do problems[0] = problem(shmb_wait(handle(), timeout));
      check(problems);
    }

    proc beginStream(settings: string) throws {
      if !hasMetadata then writeMetadata();
      for ids in (1..<numLocales, 0..<1) {  // on locale 0 last
        var problems: [LocaleSpace] string;
        coforall id in ids with (ref problems) do on Locales[id] {
          const text = settings;
          problems[id] = problem(shmb_begin_stream(handle(), text.c_str()));
        }
        check(problems);
      }
      isStreaming = true;
    }

    proc checkPushed() throws {
      if isHanded then throw new Error("the last push failed; push that step again first");
    }

    /* The consumer tells only locale 0 of the steps that it left out. */
    proc checkRefusals() throws {
      var problems: [0..0] string;
      on Locales[0] do problems[0] = problem(shim_say_refusals(handle()));
      check(problems);
    }

    /* Whether every locale can hand a step over. */
    proc awaitRoom(name: string, timeout: real): bool throws {
      var problems: [LocaleSpace] string, rooms: [LocaleSpace] c_int;
      coforall id in LocaleSpace with (ref problems, ref rooms) do on Locales[id] {
        const text = name;
        var hasRoom: c_int;
        problems[id] = problem(shim_await_room(handle(), text.c_str(), timeout, hasRoom));
        rooms[id] = hasRoom;
      }
      check(problems);
      return (min reduce rooms) != 0;
    }

    proc handle() {
      return writers[here.id]!.handle;
    }

    proc problem(status: c_int): string {
      return writers[here.id]!.problem(status);
    }

    proc find(in cell: order*int): int {
      return shim_find(handle(), intsOf(cell));
    }

    iter holderOf(cell: order*int) {
      for id in LocaleSpace {
        var inside = true;
        for mode in 0..<order do inside &&= boxes[id][mode].contains(cell[mode]);
        if inside then yield id;
      }
    }

    proc open() throws {
      var problems: [LocaleSpace] string, run: string;
      on Locales[0] {
        writers[0] = new Writer();
        problems[0] = problem(shim_open(handle(), "".c_str(), 0));
        run = fromC(shim_run(handle()));
      }
      check(problems);
      coforall id in 1..<numLocales with (ref problems) do on Locales[id] {
        const text = run;
        writers[id] = new Writer();
        problems[id] = problem(shim_open(handle(), text.c_str(), id: c_int));
      }
      check(problems);
    }

    /* Once every locale has its part. */
    proc noteBoxes() {
      coforall id in LocaleSpace do on Locales[id] {
        var box: order*range;
        for mode in 0..<order do box[mode] = shim_start(handle(), mode: c_int)..<shim_stop(handle(), mode: c_int);
        boxes[id] = box;
        if id == 0 then base = shim_base(handle());
      }
    }

    /* Once the parts are filled. */
    proc writeMetadata() throws {
      var descriptions, problems: [LocaleSpace] string;
      coforall id in LocaleSpace with (ref descriptions) do on Locales[id] do
        descriptions[id] = fromC(shim_describe(handle()));
      on Locales[0] {
        const path = meta, joined = "\f".join(descriptions);
        problems[0] = problem(shim_publish(handle(), path.c_str(), numLocales: c_int, joined.c_str()));
      }
      check(problems);
      hasMetadata = true;
    }
  }

  /* Empty parts to fill in place: locale i gets `counts[i]` entries in `boxes[i]`. `sorted`: in row-major order. */
  proc allocate(meta: string, shape, boxes: [], counts: [] int, base = 1, sorted = false, buffers = 1,
                skip = false) throws {
    return makeParts(meta, shape, boxes, counts, base, sorted, dense=false, columnMajor=false, ghosts=0, buffers, skip);
  }

  /* Dense parts to fill in place: `localValues()` on locale i has every cell of `boxes[i]`, by default row-major.
     `ghosts` is one number of cells for every side, or a tuple with one for each mode. */
  proc allocateDense(meta: string, shape, boxes: [], base = 1, columnMajor = false, ghosts: ?t = 0, buffers = 1,
                     skip = false) throws {
    const noCounts: [LocaleSpace] int;
    return makeParts(meta, shape, boxes, noCounts, base, sorted=false, dense=true, columnMajor, ghosts, buffers, skip);
  }

  private proc makeParts(meta: string, shape, boxes: [], counts: [] int, base: int, sorted: bool, dense: bool,
                         columnMajor: bool, ghosts, buffers: int, skip: bool) throws {
    param order = shape.size;
    if boxes.size != numLocales || counts.size != numLocales then
      throw new Error("expected one box and one count for each locale");
    const ownBoxes: [LocaleSpace] order*range = boxes, ownCounts: [LocaleSpace] int = counts;
    var tensor = new SharedTensor(order, meta, shape, buffers=buffers), problems: [LocaleSpace] string;
    const view = tensor.borrow();
    view.open();
    coforall id in LocaleSpace with (ref problems) do on Locales[id] {
      var lengths = shape, starts, stops, widths: order*int;
      for mode in 0..<order {
        const indices = ownBoxes[id][mode];
        starts[mode] = if indices.size == 0 then base else indices.low;
        stops[mode] = starts[mode] + indices.size;
        widths[mode] = if isTuple(ghosts) then ghosts[mode] else ghosts;
      }
      const whole = intsOf(lengths), low = intsOf(starts), high = intsOf(stops);
      problems[id] = view.problem(shim_set_buffers(view.handle(), max(0, min(buffers, 1000)): c_int, skip: c_int));
      if problems[id] == "" then problems[id] = view.problem(
        if dense then shim_allocate_dense(view.handle(), order: c_int, whole, base, columnMajor: c_int, low, high,
                                          intsOf(widths))
        else shim_allocate(view.handle(), order: c_int, whole, base, sorted: c_int, low, high, ownCounts[id]));
    }
    check(problems);
    view.noteBoxes();
    return tensor;
  }

  /* Every locale reads its own slab of a plain FROSTT file, with an equal share of the nonzeros. */
  proc readFrostt(meta: string, path: string, param order: int) throws {
    var tensor = new SharedTensor(order, meta), problems: [LocaleSpace] string;
    const view = tensor.borrow();
    view.open();
    coforall id in LocaleSpace with (ref problems) do on Locales[id] {
      const name = path;
      var lengths: order*int;
      problems[id] = view.problem(shim_read(view.handle(), name.c_str(), order: c_int, id: c_int, numLocales: c_int,
                                            intsOf(lengths)));
      if id == 0 then view.shape = lengths;
    }
    check(problems);
    view.noteBoxes();
    return tensor;
  }

  /* A sparse array over a Block-distributed domain. Each locale copies its own entries, once. */
  proc publish(meta: string, const ref A: []) throws {
    param order = A.rank;
    const ref space = A.domain.parentDom;
    var base = max(int), shape: order*int, boxes: [LocaleSpace] order*range, counts: [LocaleSpace] int;
    for mode in 0..<order do base = min(base, space.dim(mode).low);
    for mode in 0..<order do shape[mode] = space.dim(mode).high - base + 1;
    coforall id in LocaleSpace with (ref boxes, ref counts) do on Locales[id] {
      boxes[id] = space.localSubdomain().dims();
      if space.localSubdomain().size > 0 then counts[id] = A.localSubdomain().size;
    }
    var tensor = allocate(meta, shape, boxes, counts, base, sorted=true);
    const view = tensor.borrow();
    coforall id in LocaleSpace do on Locales[id] do if counts[id] > 0 {
      var coords = view.localCoords(), values = view.localValues();
      for (cell, n) in zip(A.localSubdomain(), 0..) {
        coords[n] = cell;
        values[n] = A[cell];
      }
    }
    return tensor;
  }

  /* A dense array, Block-distributed or local. Each locale copies its own cells, once. */
  proc publishDense(meta: string, const ref A: []) throws {
    param order = A.rank;
    var base = max(int), shape: order*int, boxes: [LocaleSpace] order*range;
    for mode in 0..<order do base = min(base, A.domain.dim(mode).low);
    for mode in 0..<order do shape[mode] = A.domain.dim(mode).high - base + 1;
    coforall id in LocaleSpace with (ref boxes) do on Locales[id] do boxes[id] = A.localSubdomain().dims();
    var tensor = allocateDense(meta, shape, boxes, base);
    const view = tensor.borrow();
    coforall id in LocaleSpace do on Locales[id] {
      var values = view.localValues();
      for (cell, n) in zip(A.localSubdomain(), 0..) do values[n] = A[cell];
    }
    return tensor;
  }

  private proc check(const ref problems: [] string) throws {
    for problem in problems do if problem != "" then throw new Error(problem);
  }
}
