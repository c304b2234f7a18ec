"""Lets vLLM's wheel for CUDA run on a CPU, with the stand-ins for its kernels in `cpu_worker`."""

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        config.scheduler_config.async_scheduling = False
        config.parallel_config.worker_cls = "cpu_worker.Worker"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True
