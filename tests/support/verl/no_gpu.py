"""What lets verl start without a GPU. Each of its processes loads this, through VERL_USE_EXTERNAL_MODULES."""

from types import SimpleNamespace

from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


def _nothing(*_, **__):
    return 0


_MEMORY = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(("is_available", "empty_cache", "synchronize", "set_device", *_MEMORY), _nothing),
        get_device_name=lambda: "CPU",
        mem_get_info=lambda: (0, 0),
    )
    set_allocator_settings = _nothing

    def current_device(self):
        return "cpu"


set_platform(Cpu())
