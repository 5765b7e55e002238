"""Sets up an installation: the files of `promalloc init`, and the programs and demo of `promalloc up`."""
