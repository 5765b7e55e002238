"""Starting jobs on a lease. The launchers are pure functions of its JSON; `run` carries them out."""
