"""`recover plan`: settles what all hosts of a recovery must agree on, and proves that it restores.

Start at `planner.py`. It loads the point (`point.py`), reads what that holds (`contents.py`), finds the hosts
(`hosts.py`), their kits (`kits.py`) and the versions (`software.py`), and compares the point with the present
(`discards.py`). `report.py` is what the user sees.
"""
