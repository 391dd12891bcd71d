"""`status --fleet`: judges every cluster that saves to a bucket, from that bucket alone.

Start with `survey`, which walks the folders. For each, `listing` lists the objects, `sample` reads the few
sidecars and notes that decide the verdict, and `journal` finds the journal's end. `judge` then applies the
rules of the ordinary status, with no I/O. `setup` makes the sidecar keys that stand in for the settings.
"""
