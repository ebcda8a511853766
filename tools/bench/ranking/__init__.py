"""policy_ranking: does the world model rank cloned policies as Meta-World does? docs/results.md has the protocol."""
