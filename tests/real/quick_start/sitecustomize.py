"""vLLM's processes run this first. The garbage collector would take a fifth of the time of their imports."""

import gc

gc.set_threshold(200_000)
