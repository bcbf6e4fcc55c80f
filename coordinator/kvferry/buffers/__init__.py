"""Owned shared buffers: a payload from one process to one reader, through shared memory.

The reader connects to the owner and names a generation; it is given the memory, and later acknowledges. The closing
of that connection tells the owner of a reader's death. Nothing here is particular to Linux.
"""
