"""`status --fleet`: judges every cluster that saves to a bucket, from that bucket alone.

Start with `survey`, which walks the folders. For each, `listing` lists the objects, `sample` reads the few
sidecars and notes that decide the verdict, `journal` finds the journal's end, and `hidden` looks at old
versions. `judge` then applies the rules of the ordinary status, with no I/O. `setup` makes the sidecar keys
that stand in for the settings.
"""
