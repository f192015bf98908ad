"""Engines take ordered corner boxes and say which are kept. `contract` defines that, `choice` picks one."""
