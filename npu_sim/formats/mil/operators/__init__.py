"""How each MIL operation is lowered. Importing a module here fills `arguments.LOWERINGS`."""
