"""Plug-ins for vLLM, Ray, torchft and verl. Each module imports its framework, so none is imported
here."""
