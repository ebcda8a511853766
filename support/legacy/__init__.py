"""All that knows what earlier versions stored. A new run on new files enters none of it.

upgrade.py brings a checkpoint, a config or an agent up to date as it is read. The other files have what only a stored
run needs, in order to predict and resume as it did.
"""
