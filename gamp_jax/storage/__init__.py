"""`save` and `load` keep a model in a file, under the public names of its classes."""
