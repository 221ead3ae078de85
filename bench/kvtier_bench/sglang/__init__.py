"""kvtier beside SGLang's file backends. `on_cpu` and `pools` run in SGLang's environment."""
