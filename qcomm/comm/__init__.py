"""How ranks reach each other: nodes, links, the order of calls, and byte counts."""
