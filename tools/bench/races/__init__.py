"""Quality for time: how soon our trainers reach what a peer's reach in --peer_minutes.

`tasks` has the data and the scores that all sides share, `referee` runs the sides, and each other module is a side.
"""
