"""etcd's members: who they are, whether they are healthy, and whether they hold the same data.

`roster` maps members to nodes. `survey` asks them for their state and their hashes, and `comparison` decides
from the answers whose copies are suspect. `monitor` does both for rounds and for the status; start there.
`problems` words the findings, and `suspect_notes` marks the suspect copies in the stores.
"""
