"""How `pack` chooses: it learns what is asked for, and takes what such requests will miss least."""
