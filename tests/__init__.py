import gc
import os

# Before any library reads it. bitsandbytes would otherwise fetch a kernel as it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
# At the default of 700, the garbage collector takes a third of the time of importing torch and transformers.
gc.set_threshold(100_000)
