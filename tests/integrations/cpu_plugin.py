"""vLLM imports this before it has a platform, so the platform's class cannot be here."""


def platform():
    return "cpu_platform.Platform"
