"""The lowering of each TFLite operator, by family. Importing a module here fills `context.LOWERINGS`."""
