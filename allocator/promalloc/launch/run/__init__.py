"""What `promalloc run` does between the grant and the release."""
