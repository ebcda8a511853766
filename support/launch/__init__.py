"""Starting a job: set-up, the wheel's command, torchrun, and a node's place among the others."""
