"""Active exploration for IRL: confidence bounds, (ACE), strategies and their loop. Arrays are `[H, A, S]`."""
