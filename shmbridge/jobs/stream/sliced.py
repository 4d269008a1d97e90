"""The slices of one mode of a whole tensor, as steps. Each proc cuts them from its own share, or from the file."""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.tensor import Box, DensePart, Labels, Model, Part, Stored
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.labels.timekeeping import tell_of_other_clocks

BATCH_BYTES = 32 << 20  # of a file's steps, read at once

# An empty step takes time and memory too. A tensor is refused if it has more steps than both of these allow.
FEW_STEPS = 1_000_000
MOST_STEPS_PER_NONZERO = 100


class Sliced(Feed):
    def __init__(
        self, tensor: DistributedTensor, labels: Labels | None, mode: int | str, stored: Stored | None
    ) -> None:
        """The `labels` count on proc 0."""
        self._tensor, self._stored, self._all = tensor, stored, labels or Labels(tensor.shape)
        self.mode = tensor.team.on_first(lambda: self._all.mode_meant(mode))
        if len(tensor.shape) < 2:
            raise InputError("a stream needs a tensor of at least two modes")
        self.count = tensor.shape[self.mode]
        if not tensor.is_dense and self.count > max(FEW_STEPS, MOST_STEPS_PER_NONZERO * tensor.nnz):
            raise InputError(
                f"the stream would have {self.count:,} steps for {tensor.nnz:,} nonzeros, nearly all of them empty; "
                "renumber the indices of that mode without gaps, or put them in wider bins"
            )
        has_labels = tensor.team.broadcast(bool(self._all[self.mode]))
        self.run = (
            secrets.token_hex() if has_labels else f"mode {self.mode} of {list(tensor.shape)}"
        )  # labels tell more
        self.mode_name, self._shape = self._all.names[self.mode], self._without(tensor.shape)
        texts, is_named = self._without(self._all), self._all.names != default_names(len(self._all))
        names = self._without(self._all.names) if is_named else default_names(len(texts))
        self._labels = self._all.with_texts(self._shape, dict(zip(names, texts, strict=True)))
        self._parts = [share.part.entries(*share.entries) for share in tensor.shares]
        self._orders = [np.argsort(part.coords[self.mode], kind="stable") for part in self._parts]
        self._keys = [part.coords[self.mode][order] for part, order in zip(self._parts, self._orders, strict=True)]
        self._blocks = [] if stored else tensor.blocks
        self._in_memory = range(0)

    def check_follows(self, earlier: Model) -> None:
        tell_of_other_clocks(earlier.labels.timekeeping, self._all.timekeeping, self._all.names)
        is_named = self._all.names != default_names(len(self._all))
        if not is_named and (before := earlier.report.get("scored_mode", self.mode)) != self.mode:
            raise InputError(f"the stream so far took the slices of mode {before}, and these are of mode {self.mode}")

    def find(self, number: int) -> Presence:
        return Presence.HERE if number < self._tensor.shape[self.mode] else Presence.NEVER

    def step(self, number: int) -> Step:
        team, whole = self._tensor.team, Box.whole(self._shape)
        with team.together():
            if self._stored and number not in self._in_memory:
                self._read(self._stored, number)
            shares, blocks = list(self._shares_at(number)), list(self._blocks_at(number))
        nnz = sum(team.gather_all(sum(each.nnz for each in shares) + sum(each.nnz for each in blocks)))
        texts, tensor = (
            self._all[self.mode],
            DistributedTensor(team, self._shape, nnz, [whole], shares, blocks, self._tensor.is_dense),
        )
        return Step(tensor, self._labels, texts[number] if texts else None)

    def refuse(self, number: int, error: InputError) -> None:
        where = self._tensor.team.broadcast(self._all.text(self.mode, number))
        raise InputError(f"in the step with {self.mode_name} {where}: {error}")

    def _without(self, each_mode: Any) -> tuple[Any, ...]:
        return tuple(item for mode, item in enumerate(each_mode) if mode != self.mode)

    def _shares_at(self, number: int) -> Iterator[Share]:
        for part, order, keys in zip(self._parts, self._orders, self._keys, strict=True):
            start, stop = part.box[self.mode]
            if start <= (index := number + part.base) < stop:
                key = keys.dtype.type(index)  # another type would have all the keys converted
                some, box = (
                    order[keys.searchsorted(key) : keys.searchsorted(key, "right")],
                    Box(self._without(part.box)),
                )
                coords = np.array([indices[some] for indices in self._without(part.coords)])
                yield Share(Part(coords, part.values[some], box, part.base), (0, some.size), box.shifted(-part.base))

    def _blocks_at(self, number: int) -> Iterator[DensePart]:
        for block in self._blocks:
            start, stop = block.box[self.mode]
            if start <= number < stop:
                values = np.moveaxis(block.values, self.mode, 0)[number - start]
                yield DensePart(np.asarray(values, order=block.order), Box(self._without(block.box)))

    def _read(self, stored: Stored, first: int) -> None:
        team, longest = self._tensor.team, int(np.argmax(self._shape))
        own = Box.whole(stored.shape).slab(team.proc, team.proc + 1, team.size, longest + (longest >= self.mode))
        dtype = np.dtype("f4" if stored.dtype.kind == "f" and stored.dtype.itemsize <= 4 else "f8")
        count = max(BATCH_BYTES // (dtype.itemsize * own.narrowed(self.mode, 0, 1).cells or 1), 1)
        self._in_memory, self._blocks = range(first, min(first + count, stored.shape[self.mode])), []
        box = own.narrowed(self.mode, first, self._in_memory.stop)
        batch = DensePart(np.empty(box.lengths, dtype, stored.order), box)
        for piece, values in stored.pieces(box):
            batch.within(piece).values[...] = values
        self._blocks = [batch] if box.cells else []
