"""Who may have what is free, when others wait for it too."""
