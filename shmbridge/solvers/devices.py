"""The device that this proc fits on, and its dense blocks there."""

from shmbridge.errors import InputError
from shmbridge.kernels.device import Device, open_device
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.parallel.resources import place_on_host
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.tensor.part import DensePart


def own_device(team: Team, name: str) -> Device:
    """If any proc lacks it, all fail."""
    place = place_on_host(team) if name == "gpu" else 0
    with team.together():
        return open_device(name, place)


def blocks_on(device: Device, tensor: DistributedTensor) -> list[DensePart]:
    with tensor.team.together():
        size = sum(block.values.nbytes for block in tensor.blocks)
        if isinstance(device, Gpu) and size > 0.8 * (free := device.free_bytes()):
            raise InputError(
                f"a proc's dense parts take {size / 2**30:,.1f} GiB, and its {device.name} has {free / 2**30:,.1f} free"
            )
        return [DensePart(device.upload(block.values), block.box) for block in tensor.blocks]
