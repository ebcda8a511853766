"""What earlier versions stored, brought up to date as it is read. A new run on new files enters none of it.

upgrade.py does that for a checkpoint, a config or an agent. parts/legacy has what only a stored model computes.
"""
