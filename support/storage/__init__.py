"""Files that are never lost and never run: plain files, caches, shared models, the hub, and trainers' scripts."""
