"""The device that this proc fits on, and its dense blocks there."""

import os

from shmbridge.errors import InputError
from shmbridge.kernels.device import Device, open_device
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.parallel.resources import place_on_host, require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.tensor.part import DensePart


def own_device(team: Team, name: str) -> Device:
    """If any proc lacks it, all fail."""
    place = place_on_host(team) if name == "gpu" else 0
    with team.together():
        return open_device(name, place)


def room_on(gpu: Gpu, team: Team, size: float, purpose: str) -> float:
    """What `size` bytes leave of this proc's share of the GPU. If they do not fit on any, all procs fail."""
    free, place = gpu.free_bytes(), (os.uname().nodename, gpu.bus)
    share = free / team.gather_all(place).count(place)
    with team.together():
        if size > share:
            raise InputError(
                f"a proc needs {size / 2**30:,.1f} GiB for {purpose}, and has {share / 2**30:,.1f} on its {gpu.name}"
            )
    return share - size


def require_room(device: Device, team: Team, size: int, purpose: str) -> None:
    if isinstance(device, Gpu):
        room_on(device, team, 1.25 * size, purpose)  # the rest is for tiles
    else:
        require_memory(team, size, purpose)


def blocks_on(device: Device, tensor: DistributedTensor) -> list[DensePart]:
    if device.is_gpu:
        require_room(device, tensor.team, sum(block.values.nbytes for block in tensor.blocks), "its dense parts")
    return [DensePart(device.upload(block.values), block.box) for block in tensor.blocks]
