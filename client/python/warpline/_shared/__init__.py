"""Passes large payloads to a server on this machine through shared memory.

memory.py   regions: memory that can be shared, and taken back
regions.py  which regions a client's server knows, and the client's pool of them
loan.py     the memory that one request lends to the server
"""
