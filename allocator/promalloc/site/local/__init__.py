"""The programs that `promalloc up` runs beside the allocator."""
