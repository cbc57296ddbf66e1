"""Tables from results. Nothing here needs torch or Ray."""
