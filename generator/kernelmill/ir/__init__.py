"""The intermediate representation: tensors, expressions, graphs, views and programs."""
